//! Lets programs that know no proxy reach the allowed hosts. The sandbox still has no route out.
//!
//! ```text
//! getaddrinfo ──▶ dns ──▶ an address that stands for the name
//! connect ──▶ intercept (Linux) or tun (gVisor) ──▶ outward ══ link ══▶ the service, which decides
//! ```
//!
//! The guest listens on no port for this, so a user's own server can have any.

mod dns;
mod intercept;
mod loopback;
mod names;
mod nat;
mod outward;
mod seccomp;
mod tun;

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4},
    os::fd::OwnedFd,
    sync::{Arc, mpsc as sync_mpsc},
    thread,
};

use berth_proto::{
    guest::LoopbackRule,
    sandbox::{GuestSettings, PROXY_PORT},
};
use tokio::sync::{mpsc, watch};

pub(crate) use self::outward::Opening;
use self::outward::Outward;
use crate::gvisor;

/// How many connections and lookups may wait for the service.
const QUEUE_LENGTH: usize = 256;
/// On Linux, intercepted connections go to this address. Its port is the proxy's, so it takes no further one.
const INTERCEPTED: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 2), PROXY_PORT);

/// How the guest gets hold of connections.
enum Capture {
    /// The template allows no host, so only lookups are answered.
    None,
    Seccomp(sync_mpsc::Receiver<OwnedFd>),
    Tun(OwnedFd),
}

pub(crate) struct Network {
    outward: Arc<Outward>,
    loopback_rules: watch::Sender<Vec<LoopbackRule>>,
    /// Whether the guest itself listens on the loopback ports that the template lists.
    listens_on_loopback: bool,
    /// The name server's socket, until a runtime takes it.
    name_server: Option<std::net::UdpSocket>,
}

impl Network {
    /// Makes the device through which gVisor's connections come. It needs rights that the guest then gives up.
    pub(crate) fn open_device(settings: &GuestSettings) -> Option<OwnedFd> {
        let device = (settings.network && gvisor::is_kernel() && !settings.in_pod).then(tun::open)?;
        device.inspect_err(only_the_proxy).ok()
    }

    /// This must be called on the thread that starts the supervisors, before there are any.
    pub(crate) fn start(
        settings: &GuestSettings,
        device: Option<OwnedFd>,
    ) -> io::Result<(Self, mpsc::Receiver<Opening>)> {
        let (openings, received) = mpsc::channel(QUEUE_LENGTH);
        let (loopback_rules, rules) = watch::channel(Vec::new());
        let outward = Arc::new(Outward::new(openings));
        let name_server = dns::bind().inspect_err(only_the_proxy).ok();
        let mut network =
            Self { outward, loopback_rules, listens_on_loopback: device.is_some(), name_server };
        let (listener, listener_received) = sync_mpsc::channel();
        let capture = match device {
            Some(device) => Capture::Tun(device),
            None if settings.network && !gvisor::is_kernel() => Capture::Seccomp(listener_received),
            None => Capture::None,
        };
        let needs_filter = match &capture {
            Capture::None => return Ok((network, received)),
            other => matches!(other, Capture::Seccomp(_)),
        };
        // The thread is started before the filter is, so that its own connections are not intercepted.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (outward, name_server) = (network.outward.clone(), network.name_server.take());
        thread::Builder::new().spawn(move || {
            runtime.block_on(async {
                if let Some(socket) = name_server {
                    tokio::spawn(dns::serve(socket, outward.clone()));
                }
                if let Err(cause) = serve(capture, outward, rules).await {
                    only_the_proxy(&cause);
                }
                std::future::pending::<()>().await;
            })
        })?;
        if needs_filter && let Ok(descriptor) = seccomp::install().inspect_err(only_the_proxy) {
            let _ = listener.send(descriptor);
        }
        Ok((network, received))
    }

    /// Answers lookups on the caller's runtime, unless a thread of the network's own does.
    pub(crate) fn answer_lookups(&mut self) {
        if let Some(socket) = self.name_server.take() {
            tokio::spawn(dns::serve(socket, self.outward.clone()));
        }
    }

    pub(crate) fn set_loopback_rules(&self, rules: Vec<LoopbackRule>) {
        self.loopback_rules.send_if_modified(|old| std::mem::replace(old, rules.clone()) != rules);
    }

    /// Returns the address at which a server in the sandbox is reached. It never leads to the guest's own
    /// listener for a listed port, or whoever has a preview URL could reach the service's host.
    pub(crate) fn own_address(&self, port: u16) -> Ipv4Addr {
        let is_taken = self.listens_on_loopback
            && loopback::listeners(&self.loopback_rules.borrow())
                .contains(&SocketAddrV4::new(Ipv4Addr::LOCALHOST, port));
        if is_taken { loopback::OWN_SERVERS } else { Ipv4Addr::LOCALHOST }
    }
}

async fn serve(
    capture: Capture,
    outward: Arc<Outward>,
    rules: watch::Receiver<Vec<LoopbackRule>>,
) -> io::Result<()> {
    match capture {
        Capture::None => Ok(()),
        Capture::Seccomp(listener) => {
            let Ok(listener) = listener.recv() else { return Ok(()) };
            outward.listen(INTERCEPTED)?;
            intercept::serve(listener, outward, rules).await
        }
        Capture::Tun(device) => {
            outward.listen(nat::LISTENER)?;
            tokio::spawn(loopback::listen(outward.clone(), rules));
            tun::serve(device, outward).await
        }
    }
}

fn only_the_proxy(cause: &io::Error) {
    eprintln!("berth-guest: programs can reach other hosts only through the proxy: {cause}");
}
