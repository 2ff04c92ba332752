//! Checks that a stream is a whole tar. Only headers are read; the guest that unpacks it judges its names.
//!
//! `tar::Archive` does not fit: it reads long names of any size, and takes a cut tar for a whole one.

use berth_proto::{
    sandbox::{SNAPSHOT_FORMAT, SNAPSHOT_IMAGE, SNAPSHOT_MARKER},
    v1::Reason,
};

use crate::domain::{CallError, KeptImage};

const BLOCK: usize = 512;
const PAX_BYTES: usize = 64 << 10;
const FORMAT_BYTES: usize = 16;
const IMAGE_BYTES: usize = 4096;

#[derive(Default)]
pub(super) struct TarValidator {
    expected: Expected,
    /// The part of the expected bytes that has arrived.
    gathered: Vec<u8>,
    /// How many bytes must be skipped before the expected ones.
    skip: u64,
    /// The first bytes of the stream, which identify other kinds of archive.
    start: Vec<u8>,
    pax_size: Option<u64>,
    format: Option<String>,
    image: Vec<u8>,
}

/// What comes next in the stream.
#[derive(Clone, Copy, Default)]
enum Expected {
    #[default]
    Header,
    /// The records of a PAX header, with their size.
    PaxRecords(u64),
    /// The content of the member that names an export's format, with its size.
    Format(u64),
    /// The content of the member that names an export's image, with its size.
    Image(u64),
    /// A block of a sparse member's extents, with the size of the content that follows the last.
    Extents(u64),
    SecondEndBlock,
    Ended,
    Invalid,
}

impl TarValidator {
    pub(super) fn feed(&mut self, mut data: &[u8]) {
        self.start.extend(data.iter().take(4 - self.start.len()));
        loop {
            let skipped = self.skip.min(data.len() as u64);
            self.skip -= skipped;
            data = &data[skipped as usize..];
            let length = match self.expected {
                Expected::Header | Expected::Extents(_) | Expected::SecondEndBlock => BLOCK,
                Expected::PaxRecords(size) => size.min(PAX_BYTES as u64) as usize,
                Expected::Format(size) => size.min(FORMAT_BYTES as u64) as usize,
                Expected::Image(size) => size.min(IMAGE_BYTES as u64) as usize,
                Expected::Ended | Expected::Invalid => return,
            };
            let missing = length - self.gathered.len();
            let (taken, rest) = data.split_at(data.len().min(missing));
            data = rest;
            self.gathered.extend(taken);
            if self.gathered.len() < length {
                return;
            }
            let gathered = std::mem::take(&mut self.gathered);
            self.expected = self.take(&gathered).unwrap_or(Expected::Invalid);
        }
    }

    fn take(&mut self, bytes: &[u8]) -> Option<Expected> {
        let size = match self.expected {
            Expected::Header => return self.take_header(bytes),
            Expected::PaxRecords(size) => {
                let mut records = tar::PaxExtensions::new(bytes).map_while(Result::ok);
                let stated = records.find(|record| record.key() == Ok("size"));
                self.pax_size = stated.and_then(|size| size.value().ok()?.parse().ok());
                size
            }
            Expected::Format(size) => {
                self.format = Some(str::from_utf8(bytes).ok()?.trim().into());
                size
            }
            Expected::Image(size) => {
                self.image = bytes.into();
                size
            }
            Expected::Extents(size) => {
                let mut block = tar::GnuExtSparseHeader::new();
                block.as_mut_bytes().copy_from_slice(bytes);
                return Some(if block.is_extended() { self.expected } else { self.skip_content(size) });
            }
            _ => return Some(Expected::Ended),
        };
        self.skip = size.next_multiple_of(BLOCK as u64) - bytes.len() as u64;
        Some(Expected::Header)
    }

    fn take_header(&mut self, bytes: &[u8]) -> Option<Expected> {
        if bytes.iter().all(|&byte| byte == 0) {
            return Some(Expected::SecondEndBlock);
        }
        let mut header = tar::Header::from_byte_slice(bytes).clone();
        let stated = header.cksum().ok()?;
        header.set_cksum();
        let size = self.pax_size.take().or_else(|| header.entry_size().ok())?;
        if stated != header.cksum().ok()? || size > 1 << 60 {
            return None;
        }
        let path = header.path_bytes();
        let name = path.strip_prefix(b"./").unwrap_or(&path);
        Some(if header.entry_type().is_pax_local_extensions() {
            Expected::PaxRecords(size)
        } else if header.entry_type().is_gnu_sparse() && header.as_gnu()?.is_extended() {
            Expected::Extents(size)
        } else if name == SNAPSHOT_MARKER.as_bytes() {
            Expected::Format(size)
        } else if name == SNAPSHOT_IMAGE.as_bytes() {
            Expected::Image(size)
        } else {
            self.skip_content(size)
        })
    }

    fn skip_content(&mut self, size: u64) -> Expected {
        self.skip = size.next_multiple_of(BLOCK as u64);
        Expected::Header
    }

    /// Returns the image whose changes the tar says that it holds.
    pub(super) fn claimed_image(&self) -> Result<Option<KeptImage>, CallError> {
        if self.format.as_deref() != Some("3") {
            return Ok(None);
        }
        match serde_json::from_slice::<KeptImage>(&self.image) {
            Ok(image) if image.check().is_ok() => Ok(Some(KeptImage { imported: true, ..image })),
            _ => Err(CallError::new(
                Reason::InvalidArchive,
                format!(
                    "the snapshot's member {SNAPSHOT_IMAGE} is missing or damaged; export the snapshot again"
                ),
            )),
        }
    }

    /// Fails unless the stream was a whole tar. Returns true for a plain tar, and false for an export.
    pub(super) fn finish(self) -> Result<bool, CallError> {
        let is_known =
            |format: &str| format.parse().is_ok_and(|format| (1..=SNAPSHOT_FORMAT).contains(&format));
        let fault = match (self.expected, self.format, &self.start[..]) {
            (Expected::Ended, None, _) => return Ok(true),
            (Expected::Ended, Some(format), _) if is_known(&format) => return Ok(false),
            (Expected::Ended, Some(format), _) => {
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
            (Expected::Invalid, ..) => "is not a tar, or is damaged; send a plain, uncompressed tar",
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
        let mut validator = TarValidator::default();
        for piece in tar.chunks(piece) {
            validator.feed(piece);
            assert!(validator.gathered.len() < PAX_BYTES);
        }
        validator.finish().map_err(|error| error.message().into())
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
