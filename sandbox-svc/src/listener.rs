//! Where the service listens, and with what protection.

use std::{net::SocketAddr, path::Path, sync::Arc};

use berth_common::listen;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::{Config, DataDir, Error};

/// The config's TLS, if it has any.
pub(crate) fn tls(config: &Config) -> Result<Option<TlsAcceptor>, Error> {
    let Some(files) = &config.tls else { return Ok(None) };
    Ok(Some(Arc::new(files.read(Path::new(""))?.server_config()?).into()))
}

/// With no address in the config, it keeps to the port that it had, which the URLs given out contain.
pub(crate) async fn listen_for_previews(
    config: &Config,
    data: Option<&DataDir>,
) -> Result<(TcpListener, SocketAddr), Error> {
    let setting = "`preview.listen`";
    if let Some(address) = &config.preview.listen {
        return Ok(listen(&[address], config.allow_plaintext, setting).await?);
    }
    if let Some(last) = data.and_then(DataDir::preview_address) {
        match listen(&[&last], false, setting).await {
            Ok(listening) => return Ok(listening),
            Err(cause) => tracing::warn!("earlier preview URLs no longer work: {cause}"),
        }
    }
    let (listener, address) = listen(&["127.0.0.1:0"], false, setting).await?;
    if let Some(data) = data {
        data.remember_preview_address(&address.to_string());
    }
    Ok((listener, address))
}
