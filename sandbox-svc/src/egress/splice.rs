//! Joins two connections, and checks the server name in the client's TLS handshake.

use std::{io, time::Duration};

use berth_proto::tunnel::PIECE_BYTES;
use rustls::server::Acceptor;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::watch,
};

use crate::{
    domain::{Destination, Host},
    runtime::Stream,
};

/// How long one side may be silent once the other has closed. Without it, a server that never
/// closes would keep one of the sandbox's connections for good.
const HALF_CLOSED_WAIT: Duration = Duration::from_mins(2);
/// The fatal TLS alert `access_denied`.
pub(super) const DENIED_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

pub(super) enum SpliceError {
    Io,
    /// The TLS handshake is for this other name, or cannot be read.
    OtherName(Option<String>),
}

impl From<io::Error> for SpliceError {
    fn from(_: io::Error) -> Self {
        Self::Io
    }
}

/// Copies bytes both ways until both sides have closed. With a `destination`, a TLS handshake for any other name
/// is not passed on.
pub(super) async fn splice(
    client: impl Stream,
    server: impl Stream,
    destination: Option<&Destination>,
) -> Result<(), SpliceError> {
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let (mut from_server, mut to_server) = tokio::io::split(server);
    let half_closed = watch::Sender::new(false);
    // The server is read meanwhile, since in some protocols it speaks first.
    let outward = async {
        if let Some(destination) = destination {
            let start = first_bytes(&mut from_client, destination).await?;
            to_server.write_all(&start).await?;
        }
        copy_one_way(&mut from_client, &mut to_server, &half_closed).await
    };
    let copied = tokio::try_join!(outward, copy_one_way(&mut from_server, &mut to_client, &half_closed));
    if let Err(SpliceError::OtherName(_)) = copied {
        let _ = to_client.write_all(&DENIED_ALERT).await;
    }
    copied.map(drop)
}

async fn copy_one_way(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    half_closed: &watch::Sender<bool>,
) -> Result<(), SpliceError> {
    let mut piece = Vec::with_capacity(PIECE_BYTES);
    let mut other_side = half_closed.subscribe();
    loop {
        let too_quiet = async {
            drop(other_side.wait_for(|closed| *closed).await);
            tokio::time::sleep(HALF_CLOSED_WAIT).await;
        };
        piece.clear();
        tokio::select! {
            biased;
            count = from.read_buf(&mut piece) => if count? == 0 { break },
            () = too_quiet => break,
        }
        to.write_all(&piece).await?;
        to.flush().await?;
    }
    half_closed.send_replace(true);
    let _ = to.shutdown().await;
    Ok(())
}

/// Reads all of a TLS hello for `destination`, or the first bytes of another protocol.
async fn first_bytes(
    client: &mut (impl AsyncRead + Unpin),
    destination: &Destination,
) -> Result<Vec<u8>, SpliceError> {
    let mut bytes = Vec::with_capacity(4096);
    let mut given = 0;
    let mut acceptor = Acceptor::default();
    client.read_buf(&mut bytes).await?;
    // Every kind and version of TLS record counts, since servers overlook odd ones.
    if !matches!(bytes[..], [20..=24, ..]) || (destination.port != 443 && starts_with_own_length(&bytes)) {
        return Ok(bytes);
    }
    loop {
        if given == bytes.len() && (bytes.len() > PIECE_BYTES || client.read_buf(&mut bytes).await? == 0) {
            return Err(SpliceError::OtherName(None));
        }
        given += acceptor.read_tls(&mut &bytes[given..]).map_err(|_| SpliceError::OtherName(None))?;
        if let Some(accepted) = acceptor.accept().map_err(|_| SpliceError::OtherName(None))? {
            return check_name(accepted.client_hello().server_name(), &destination.host).map(|()| bytes);
        }
    }
}

/// MySQL's and MongoDB's clients begin with their message's length, whose first byte can be a TLS record's.
/// A second byte of 3 is TLS's version, and so always counts as TLS.
fn starts_with_own_length(bytes: &[u8]) -> bool {
    let &[low, middle, 0, ..] = bytes else { return false };
    let length = usize::from(u16::from_le_bytes([low, middle]));
    middle != 3 && [length, length + 4].contains(&bytes.len())
}

/// Fails if a handshake asks for another name than `host`. One that asks for no name passes.
pub(super) fn check_name(asked: Option<&str>, host: &Host) -> Result<(), SpliceError> {
    match asked {
        Some(name) if !name.trim_end_matches('.').eq_ignore_ascii_case(&host.bare()) => {
            Err(SpliceError::OtherName(Some(name.into())))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;

    fn hello(name: &'static str) -> Vec<u8> {
        let config = ClientConfig::builder_with_provider(crate::crypto())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(RootCertStore::empty())
            .with_no_client_auth();
        let mut connection = ClientConnection::new(Arc::new(config), name.try_into().unwrap()).unwrap();
        let mut bytes = Vec::new();
        connection.write_tls(&mut bytes).unwrap();
        bytes
    }

    #[tokio::test]
    async fn a_hello_is_read_however_it_is_cut() {
        let in_small_records = |hello: Vec<u8>| {
            hello[5..]
                .chunks(7)
                .flat_map(|piece| [&[22, 3, 1, 0, piece.len() as u8], piece].concat())
                .collect()
        };
        let cases: [(Vec<u8>, bool); 7] = [
            (hello("a.test"), true),
            (in_small_records(hello("A.test")), true),
            (b"SSH-2.0".into(), true),
            (hello("b.test"), false),
            (in_small_records(hello("b.test")), false),
            ([vec![21, 3, 3, 0, 2, 1, 90], hello("b.test")].concat(), false),
            (hello("a.test")[..40].into(), false),
        ];
        for (bytes, passes) in cases {
            let read =
                first_bytes(&mut (&bytes[..1]).chain(&bytes[1..]), &Destination::new("a.test", 443).unwrap())
                    .await;
            assert_eq!(read.is_ok_and(|read| bytes.starts_with(&read)), passes, "{bytes:?}");
        }
    }

    #[tokio::test]
    async fn a_databases_message_is_not_taken_for_a_hello() {
        let message = [&[22, 1, 0, 1][..], &[7; 0x116]].concat();
        for (port, passes) in [(3306, true), (443, false)] {
            let read = first_bytes(&mut &message[..], &Destination::new("a.test", port).unwrap()).await;
            assert_eq!(read.is_ok(), passes);
        }
    }

    fn with_length(width: usize, content: &[u8]) -> Vec<u8> {
        [&content.len().to_be_bytes()[size_of::<usize>() - width..], content].concat()
    }

    /// Takes what [`with_length`] made.
    fn take<'a>(width: usize, bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
        let length =
            bytes.split_off(..width)?.iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
        bytes.split_off(..length)
    }

    /// Every name that a lenient server could find in the hello.
    fn names_in(mut records: &[u8]) -> Option<Vec<String>> {
        let mut message = Vec::new();
        let mut names = Vec::new();
        while let Some(record) = records.split_off(..3).and_then(|_| take(2, &mut records)) {
            message.extend(record);
        }
        let mut hello = take(3, &mut message.get(1..)?)?.get(34..)?;
        let mut extensions = [1, 2, 1, 2].map(|width| take(width, &mut hello))[3]?;
        while let Some(kind) = extensions.split_off(..2) {
            let mut content = take(2, &mut extensions)?;
            let mut list = take(2, &mut content).filter(|_| kind == [0, 0]).unwrap_or_default();
            while let Some((kind, name)) = list.split_off_first().zip(take(2, &mut list)) {
                names.extend((*kind == 0).then(|| String::from_utf8_lossy(name).into_owned()));
            }
        }
        Some(names)
    }

    #[test]
    fn fuzz_tls_hellos() {
        let host = Destination::new("a.test", 443).unwrap();
        let words = ["\0", "\0\0", ".", "b", "\x16\x03\x01\0\0"];
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        berth_fuzz::run(3000, |rng| {
            // The hello is put together here, since a real one has random bytes that no seed repeats.
            let mut extensions = vec![vec![0, 13, 0, 4, 0, 2, 4, 3], vec![0, 43, 0, 3, 2, 3, 4]];
            for _ in 0..*rng.pick(&[0, 1, 1, 1, 1, 2]) {
                let entries = (0..*rng.pick(&[1, 1, 1, 2])).flat_map(|_| {
                    let kind = u8::from(rng.one_in(9));
                    let name = rng.pick(&["a.test", "A.test.", "b.test"]);
                    let name =
                        if rng.one_in(4) { rng.mutate(name.as_bytes(), &words) } else { (*name).into() };
                    [vec![kind], with_length(2, &name[..name.len().min(300)])].concat()
                });
                extensions.push(
                    [vec![0, 0], with_length(2, &with_length(2, &entries.collect::<Vec<_>>()))].concat(),
                );
            }
            rng.rearrange(&mut extensions);
            let start = [&[3, 3][..], &[7; 32], &[0, 0, 2, 0x13, 1, 1, 0]].concat();
            let message =
                [vec![1], with_length(3, &[start, with_length(2, &extensions.concat())].concat())].concat();
            let records = rng
                .pieces(&message)
                .into_iter()
                .map(|piece| [vec![22, 3, 1], with_length(2, piece)].concat());
            let mut bytes = records.collect::<Vec<_>>().concat();
            if rng.one_in(2) {
                bytes = rng.mutate(&bytes, &words);
            }
            let [whole, cut] = [vec![&bytes[..]], rng.pieces(&bytes)].map(|pieces| {
                let pieces = futures_util::stream::iter(pieces.into_iter().map(io::Result::Ok));
                runtime.block_on(first_bytes(&mut tokio_util::io::StreamReader::new(pieces), &host)).ok()
            });
            assert_eq!(whole.is_some(), cut.is_some(), "{bytes:?}");
            let Some(passed) = cut else { return false };
            assert!(bytes.starts_with(&passed));
            if matches!(bytes[..], [20..=24, ..]) {
                // An address is no name: a server has no other site under it.
                let is_own = |name: &String| {
                    name.trim_end_matches('.').eq_ignore_ascii_case("a.test")
                        || name.parse::<std::net::IpAddr>().is_ok()
                };
                let names =
                    names_in(&passed).unwrap_or_else(|| panic!("part of a hello was passed on: {bytes:?}"));
                assert!(names.iter().all(is_own), "{names:?} in {bytes:?}");
            }
            true
        });
    }
}
