//! Calls that the Rust client never makes.

use tonic::{Request, transport::Channel};

use super::Service;

pub(crate) async fn channel(service: &Service) -> Channel {
    Channel::from_shared(service.url.clone()).unwrap().connect().await.unwrap()
}

pub(crate) fn signed<T>(service: &Service, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {}", service.token).parse().unwrap());
    request
}
