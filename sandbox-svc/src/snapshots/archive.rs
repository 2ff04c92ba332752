//! Checks that a stream is a whole tar. Only headers are read; the guest that unpacks it judges its names.
//!
//! `tar::Archive` does not fit: it reads long names of any size, and takes a cut tar for a whole one.

use berth_proto::{
    sandbox::{SNAPSHOT_FORMAT, SNAPSHOT_MARKER},
    v1::Reason,
};

use crate::domain::CallError;

const BLOCK: usize = 512;
const PAX_BYTES: usize = 64 << 10;
const FORMAT_BYTES: usize = 16;

#[derive(Default)]
pub(super) struct Examiner {
    wanted: Wanted,
    /// What has come of the wanted bytes.
    gathered: Vec<u8>,
    /// How many bytes come before them.
    skip: u64,
    /// The first bytes of all, which tell other kinds of archive.
    start: Vec<u8>,
    pax_size: Option<u64>,
    format: Option<String>,
}

#[derive(Clone, Copy, Default)]
enum Wanted {
    #[default]
    Header,
    /// Each with the size of the member.
    PaxRecords(u64),
    Format(u64),
    /// A block of a sparse member's extents, with the size of the content that follows the last.
    Extents(u64),
    SecondEndBlock,
    Ended,
    Broken,
}

impl Examiner {
    pub(super) fn feed(&mut self, mut data: &[u8]) {
        self.start.extend(data.iter().take(4 - self.start.len()));
        loop {
            let skipped = self.skip.min(data.len() as u64);
            (self.skip, data) = (self.skip - skipped, &data[skipped as usize..]);
            let length = match self.wanted {
                Wanted::Header | Wanted::Extents(_) | Wanted::SecondEndBlock => BLOCK,
                Wanted::PaxRecords(size) => size.min(PAX_BYTES as u64) as usize,
                Wanted::Format(size) => size.min(FORMAT_BYTES as u64) as usize,
                Wanted::Ended | Wanted::Broken => return,
            };
            let taken;
            (taken, data) = data.split_at(data.len().min(length - self.gathered.len()));
            self.gathered.extend(taken);
            if self.gathered.len() < length {
                return;
            }
            let gathered = std::mem::take(&mut self.gathered);
            self.wanted = self.take(&gathered).unwrap_or(Wanted::Broken);
        }
    }

    fn take(&mut self, bytes: &[u8]) -> Option<Wanted> {
        let size = match self.wanted {
            Wanted::Header => return self.take_header(bytes),
            Wanted::PaxRecords(size) => {
                let mut records = tar::PaxExtensions::new(bytes).map_while(Result::ok);
                let stated = records.find(|record| record.key() == Ok("size"));
                self.pax_size = stated.and_then(|size| size.value().ok()?.parse().ok());
                size
            }
            Wanted::Format(size) => {
                self.format = Some(str::from_utf8(bytes).ok()?.trim().into());
                size
            }
            Wanted::Extents(size) => {
                let mut block = tar::GnuExtSparseHeader::new();
                block.as_mut_bytes().copy_from_slice(bytes);
                return Some(if block.is_extended() { self.wanted } else { self.skip_content(size) });
            }
            _ => return Some(Wanted::Ended),
        };
        self.skip = size.next_multiple_of(BLOCK as u64) - bytes.len() as u64;
        Some(Wanted::Header)
    }

    fn take_header(&mut self, bytes: &[u8]) -> Option<Wanted> {
        if bytes.iter().all(|&byte| byte == 0) {
            return Some(Wanted::SecondEndBlock);
        }
        let mut header = tar::Header::from_byte_slice(bytes).clone();
        let stated = header.cksum().ok()?;
        header.set_cksum();
        let size = self.pax_size.take().or_else(|| header.entry_size().ok())?;
        if stated != header.cksum().ok()? || size > 1 << 60 {
            return None;
        }
        let name = header.path_bytes();
        Some(if header.entry_type().is_pax_local_extensions() {
            Wanted::PaxRecords(size)
        } else if header.entry_type().is_gnu_sparse() && header.as_gnu()?.is_extended() {
            Wanted::Extents(size)
        } else if name.strip_prefix(b"./").unwrap_or(&name) == SNAPSHOT_MARKER.as_bytes() {
            Wanted::Format(size)
        } else {
            self.skip_content(size)
        })
    }

    fn skip_content(&mut self, size: u64) -> Wanted {
        self.skip = size.next_multiple_of(BLOCK as u64);
        Wanted::Header
    }

    /// Returns whether it is a plain tar, and not an export.
    pub(super) fn finish(self) -> Result<bool, CallError> {
        let is_known =
            |format: &str| format.parse().is_ok_and(|format| (1..=SNAPSHOT_FORMAT).contains(&format));
        let fault = match (self.wanted, self.format, &self.start[..]) {
            (Wanted::Ended, None, _) => return Ok(true),
            (Wanted::Ended, Some(format), _) if is_known(&format) => return Ok(false),
            (Wanted::Ended, Some(format), _) => {
                let message = format!(
                    "the snapshot has format {format:?}, and this Berth reads up to {SNAPSHOT_FORMAT}; upgrade Berth"
                );
                return Err(CallError::new(Reason::InvalidArchive, message));
            }
            (
                _,
                _,
                [0x1f, 0x8b, ..]
                | [0x28, 0xb5, 0x2f, 0xfd]
                | [0xfd, b'7', b'z', b'X']
                | [b'B', b'Z', b'h', _],
            ) => "is compressed; decompress it first",
            (_, _, [b'P', b'K', 3, 4]) => "is a zip; repack it as a tar",
            (Wanted::Broken, ..) => "is not a tar, or is damaged; send a plain, uncompressed tar",
            _ => "stops before a tar's end marker; send the whole of a tar",
        };
        Err(CallError::new(Reason::InvalidArchive, format!("the file {fault}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn export() -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        archive.append_pax_extensions([("size", &b"700"[..])]).unwrap();
        for (name, content) in [("workspace/a", &[7; 700][..]), (SNAPSHOT_MARKER, b"1\n")] {
            let mut header = tar::Header::new_ustar();
            header.set_size(content.len() as u64);
            archive.append_data(&mut header, name, content).unwrap();
        }
        archive.into_inner().unwrap()
    }

    fn verdict(tar: &[u8], piece: usize) -> Result<bool, String> {
        let mut examiner = Examiner::default();
        for piece in tar.chunks(piece) {
            examiner.feed(piece);
            assert!(examiner.gathered.len() < PAX_BYTES);
        }
        examiner.finish().map_err(|error| error.message().into())
    }

    #[test]
    fn only_the_whole_of_a_tar_passes() {
        let tar = export();
        assert_eq!(verdict(&tar, 100), Ok(false));
        (0..tar.len()).for_each(|cut| assert!(verdict(&tar[..cut], 300).unwrap_err().contains("end marker")));
    }

    #[test]
    fn fuzz_imports_get_one_verdict_however_they_arrive() {
        berth_fuzz::run(1000, |rng| {
            let mut tar = rng.mutate(&export(), &["size=", "77777777777", "x", "L"]);
            // With good checksums, the changes reach the fields behind them.
            for at in [0, 1024, 2560] {
                let Some(block) = tar.get_mut(at..at + BLOCK).filter(|_| !rng.one_in(4)) else { continue };
                let mut header = tar::Header::from_byte_slice(block).clone();
                header.set_cksum();
                block.copy_from_slice(header.as_bytes());
            }
            let whole = verdict(&tar, tar.len() + 1);
            assert_eq!(verdict(&tar, 1 + rng.below(2000)), whole);
            whole.is_ok()
        });
    }
}
