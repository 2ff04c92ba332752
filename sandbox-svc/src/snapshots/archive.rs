//! Checks that a file is a whole tar. Only headers are read; the guest that unpacks it judges its names.

use std::{fs::File, io, io::Read, os::unix::fs::FileExt};

use berth_proto::{
    error,
    sandbox::{SNAPSHOT_FORMAT, SNAPSHOT_MARKER},
    v1::Reason,
};
use tonic::Status;

const BLOCK: u64 = 512;
const PAX_BYTES: u64 = 64 << 10;

/// Returns whether it is a plain tar, and not an export.
pub(super) fn examine(file: &File) -> Result<bool, Status> {
    match marker(file) {
        Ok(None) => Ok(true),
        Ok(Some(format)) if format.trim() == SNAPSHOT_FORMAT.trim() => Ok(false),
        Ok(Some(format)) => Err(error(
            Reason::InvalidArchive,
            format!(
                "the snapshot has format {:?}, and this Berth reads {}; upgrade Berth",
                format.trim(),
                SNAPSHOT_FORMAT.trim()
            ),
        )),
        Err(cause) => {
            let mut start = [0; 4];
            let _ = file.read_at(&mut start, 0);
            let fault = match (start, cause.kind()) {
                (
                    [0x1f, 0x8b, ..]
                    | [0x28, 0xb5, 0x2f, 0xfd]
                    | [0xfd, b'7', b'z', b'X']
                    | [b'B', b'Z', b'h', _],
                    _,
                ) => "is compressed; decompress it first",
                ([b'P', b'K', 3, 4], _) => "is a zip; repack it as a tar",
                (_, io::ErrorKind::UnexpectedEof) => {
                    "stops before a tar's end marker; send the whole of a tar"
                }
                _ => "is not a tar, or is damaged; send a plain, uncompressed tar",
            };
            Err(error(Reason::InvalidArchive, format!("the file {fault}")))
        }
    }
}

/// `tar::Archive` does not fit: it reads long names of any size, and takes a cut tar for a whole one.
fn marker(file: &File) -> io::Result<Option<String>> {
    let (mut offset, mut format, mut pax_size) = (0, None, None);
    loop {
        let mut header = tar::Header::new_old();
        file.read_exact_at(header.as_mut_bytes(), offset)?;
        offset += BLOCK;
        if header.as_bytes().iter().all(|&byte| byte == 0) {
            return file.read_exact_at(header.as_mut_bytes(), offset).map(|()| format);
        }
        let stated = header.cksum()?;
        header.set_cksum();
        let size = pax_size.take().map_or_else(|| header.entry_size(), Ok)?;
        if stated != header.cksum()? || size > 1 << 60 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let content = |most: u64| {
            let mut bytes = vec![0; size.min(most) as usize];
            file.read_exact_at(&mut bytes, offset).map(|()| bytes)
        };
        let name = header.path_bytes();
        if header.entry_type().is_pax_local_extensions() {
            let records = content(PAX_BYTES)?;
            let mut records = tar::PaxExtensions::new(&records).map_while(Result::ok);
            pax_size = records
                .find(|record| record.key() == Ok("size"))
                .and_then(|size| size.value().ok()?.parse().ok());
        } else if name.strip_prefix(b"./").unwrap_or(&name) == SNAPSHOT_MARKER.as_bytes() {
            content(16)?.as_slice().read_to_string(format.insert(String::new()))?;
        }
        offset += size.next_multiple_of(BLOCK);
    }
}
