//! What each call passes before its body is read: a check of its token, and an allowance of memory.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Duration,
};

use berth_proto::{error, error_with_hint, v1::Reason};
use futures_util::{StreamExt, future::BoxFuture};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use tonic::{
    Status,
    body::Body,
    codegen::{Service, http},
    metadata::MetadataMap,
    server::NamedService,
};

use super::{Caller, Core, ServiceLimits, limits::over_limit, lock};

/// Each call counts for this many bytes besides its messages, so that the allowance also limits the number of
/// calls.
const CALL_BYTES: u64 = 256 << 10;
const RETRY_AFTER: Duration = Duration::from_millis(200);

/// A tenant, or one of its users.
type Holder = (String, Option<String>);

/// An amount that each user and each tenant can hold at once.
pub(super) struct Allowance {
    per_user: u64,
    per_tenant: u64,
    refuse: fn(holder: &str, most: u64) -> Status,
    held: Mutex<HashMap<Holder, u64>>,
}

impl Allowance {
    pub(super) fn of_bytes(limits: &ServiceLimits) -> Arc<Self> {
        // Clients repeat a call that is refused for this reason.
        Self::new(limits.bytes_in_flight_per_user, limits.bytes_in_flight_per_tenant, |holder, most| {
            let problem = format!("the {holder}'s calls would have over {most} bytes in flight");
            let message =
                over_limit(&problem, "make fewer at once", &format!("bytes_in_flight_per_{holder}"));
            error_with_hint(Reason::RateLimited, message, Some(RETRY_AFTER))
        })
    }

    pub(super) fn of_streams(limits: &ServiceLimits) -> Arc<Self> {
        Self::new(limits.streams_per_user, limits.streams_per_tenant, |holder, most| {
            let problem = format!("the {holder} has {most} streams of events open");
            error(Reason::QuotaExceeded, over_limit(&problem, "close one", &format!("streams_per_{holder}")))
        })
    }

    fn new(per_user: u64, per_tenant: u64, refuse: fn(&str, u64) -> Status) -> Arc<Self> {
        Arc::new(Self { per_user, per_tenant, refuse, held: Mutex::default() })
    }

    pub(super) fn take(self: &Arc<Self>, caller: &Caller, amount: u64) -> Result<Reservation, Status> {
        let user = caller.user.clone().map(|user| (caller.tenant.clone(), Some(user)));
        let holders = user.into_iter().chain([(caller.tenant.clone(), None)]).collect();
        let reservation = Reservation { allowance: self.clone(), holders, amount: Mutex::new(0) };
        reservation.add(amount)?;
        Ok(reservation)
    }
}

/// A part of an [`Allowance`], which is given back when this is dropped.
pub(super) struct Reservation {
    allowance: Arc<Allowance>,
    holders: Vec<Holder>,
    amount: Mutex<u64>,
}

impl Reservation {
    pub(super) fn add(&self, amount: u64) -> Result<(), Status> {
        let allowance = &self.allowance;
        let mut held = lock(&allowance.held);
        for holder in &self.holders {
            let (name, most) = if holder.1.is_some() {
                ("user", allowance.per_user)
            } else {
                ("tenant", allowance.per_tenant)
            };
            if held.get(holder).unwrap_or(&0) + amount > most {
                return Err((allowance.refuse)(name, most));
            }
        }
        for holder in &self.holders {
            *held.entry(holder.clone()).or_default() += amount;
        }
        *lock(&self.amount) += amount;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut held = lock(&self.allowance.held);
        for holder in &self.holders {
            let left = held.remove(holder).unwrap_or(0) - *lock(&self.amount);
            if left > 0 {
                held.insert(holder.clone(), left);
            }
        }
    }
}

/// Puts the [`Caller`] and the call's [`Reservation`] of bytes in each request's extensions.
#[derive(Clone)]
pub(super) struct AdmissionControl<S> {
    pub(super) service: S,
    pub(super) core: Arc<Core>,
}

impl<S: NamedService> NamedService for AdmissionControl<S> {
    const NAME: &'static str = S::NAME;
}

impl<S> Service<http::Request<Body>> for AdmissionControl<S>
where
    S: Service<http::Request<Body>, Response = http::Response<Body>, Error = Infallible, Future: Send>,
    S: Clone + Send + 'static,
{
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.service.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let Self { mut service, core } = self.clone();
        Box::pin(async move {
            // A stream can last for days, and has an allowance of its own.
            let is_stream = request.uri().path().ends_with("/WatchThread");
            let (request, reservation) = match admit(&core, request).await {
                Ok(admitted) => admitted,
                Err(error) => return Ok(error.into_http()),
            };
            let response = service.call(request).await?;
            Ok(if is_stream { response } else { response.map(|body| holding(body, reservation)) })
        })
    }
}

pub(super) async fn admit(
    core: &Arc<Core>,
    request: http::Request<Body>,
) -> Result<(http::Request<Body>, Arc<Reservation>), Status> {
    let (mut head, body) = request.into_parts();
    let caller = core.authenticate(&MetadataMap::from_headers(head.headers.clone())).await?;
    let reservation = Arc::new(core.bytes_in_flight.take(&caller, CALL_BYTES)?);
    head.extensions.insert(caller);
    head.extensions.insert(reservation.clone());
    let paying = reservation.clone();
    let frames = BodyStream::new(body).map(move |frame| {
        let frame = frame?;
        paying.add(frame.data_ref().map_or(0, |data| data.len() as u64))?;
        Ok::<_, Status>(frame)
    });
    Ok((http::Request::from_parts(head, Body::new(StreamBody::new(frames))), reservation))
}

/// Keeps the share until the reply has been sent, which a caller who does not read can put off.
pub(super) fn holding(body: Body, reservation: Arc<Reservation>) -> Body {
    Body::new(body.map_frame(move |frame| {
        let _held = &reservation;
        frame
    }))
}
