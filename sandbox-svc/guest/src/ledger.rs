//! The ledger records each id that has been started, so that none runs twice, even after a restart.
//!
//! Format 1 is a 64-byte header and a ring of 64-byte records, all preallocated so that a full
//! disk cannot stop a write. A record never crosses a sector, so it is written whole or not at all.

use std::{
    collections::{HashMap, HashSet},
    fs::{File, OpenOptions},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use berth_proto::{error, v1::Reason};
use bytes::{Buf, BufMut};
use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};
use sha2::{Digest as _, Sha256};
use tokio::sync::Notify;
use tonic::Status;

use crate::{lock, user::UserThreads};

const MAGIC: &[u8; 12] = b"berth-ledger";
const FORMAT: u32 = 1;
const RECORD_BYTES: usize = 64;
const SLOTS: usize = 65_536;
/// An id is synced to disk once its call has run for this long. Most calls have been answered by then,
/// and a client does not repeat an answered call, so those never cause a sync.
const SYNC_AFTER: Duration = Duration::from_millis(20);

pub(crate) type Digest = [u8; 16];

/// This digest matches every request. It is stored for an id that was used for an unknown request.
pub(crate) const ANY_REQUEST: Digest = [0; 16];

pub(crate) fn of_process(id: &str) -> Digest {
    digest(&[b"process", id.as_bytes()])
}

pub(crate) fn of_file_change(id: &str) -> Digest {
    digest(&[b"file", id.as_bytes()])
}

/// Hashes each part with its length, so that moving bytes from one part to the next changes the digest.
pub(crate) fn digest(parts: &[&[u8]]) -> Digest {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_le_bytes());
        hasher.update(part);
    }
    let hash = hasher.finalize();
    std::array::from_fn(|index| hash[index])
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) id: Digest,
    /// The digest of the request that was made under this id.
    pub(crate) request: Digest,
    pub(crate) began: SystemTime,
    pub(crate) result: Option<Finished>,
}

/// The result of a command or a file change. The code that writes a record decides what the fields mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Finished {
    pub(crate) kind: u8,
    pub(crate) code: u8,
    pub(crate) count: u64,
}

/// A record whose work has begun. Its slot is not reused until the record is finished or forgotten.
pub(crate) struct Open {
    slot: usize,
    sequence: u64,
    record: Record,
}

pub(crate) struct Ledger {
    ring: Mutex<Ring>,
    began: Notify,
}

struct Ring {
    file: File,
    slots: usize,
    /// The first four bytes of the id in each used slot. Scanning these takes less memory than a map would.
    tags: Vec<u32>,
    open: HashSet<usize>,
    /// The open slots that may not have reached the disk, and when each began.
    unsynced: HashMap<usize, Instant>,
    next_slot: usize,
    sequence: u64,
    syncs: bool,
}

impl Ledger {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        Self::open_with(path, SLOTS)
    }

    fn open_with(path: &Path, slots: usize) -> io::Result<Self> {
        let file =
            OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
        let mut ring = Ring {
            file,
            slots,
            tags: Vec::new(),
            open: HashSet::new(),
            unsynced: HashMap::new(),
            next_slot: 0,
            sequence: 0,
            syncs: false,
        };
        // Read-ahead would pull the whole file into the sandbox's memory.
        let _ = fadvise(&ring.file, 0, None, Advice::Random);
        ring.prepare()?;
        ring.load()?;
        Ok(Self { ring: Mutex::new(ring), began: Notify::new() })
    }

    /// Syncs every new record before its work begins. A pod needs this, since its volume can move to
    /// another node after the first node has died.
    pub(crate) fn keep_synced(&self, folder: &Path) -> io::Result<()> {
        let mut ring = lock(&self.ring);
        ring.syncs = true;
        ring.file.sync_all().and_then(|()| File::open(folder)?.sync_all())
    }

    /// Syncs the ids of calls that are still running, since a client repeats those after a power loss.
    /// No call waits for the sync.
    pub(crate) fn sync_in_background(self: &Arc<Self>, threads: UserThreads) -> io::Result<()> {
        let ledger = self.clone();
        let file = Arc::new(lock(&self.ring).file.try_clone()?);
        tokio::spawn(async move {
            loop {
                ledger.began.notified().await;
                tokio::time::sleep(SYNC_AFTER).await;
                // A call that began during the sleep is checked in the next round.
                let is_due = lock(&ledger.ring).take_unsynced();
                if is_due {
                    let file = file.clone();
                    let _ = threads.run(move || file.sync_data().map_err(unusable)).await;
                }
            }
        });
        Ok(())
    }

    pub(crate) fn find(&self, id: &Digest) -> Result<Option<Record>, Status> {
        let ring = lock(&self.ring);
        let wanted = tag(id);
        let mut newest = None;
        // `contains` is vectorised, and nearly every id is new.
        if ring.tags.contains(&wanted) {
            for slot in (0..ring.tags.len()).filter(|&slot| ring.tags[slot] == wanted) {
                let (sequence, record) = ring.read(slot).map_err(unusable)?;
                if record.id == *id && newest.is_none_or(|(latest, _)| sequence > latest) {
                    newest = Some((sequence, record));
                }
            }
        }
        Ok(newest.map(|(_, record)| record))
    }

    pub(crate) fn begin(&self, id: Digest, request: Digest) -> Result<Open, Status> {
        let mut ring = lock(&self.ring);
        let record = Record { id, request, began: SystemTime::now(), result: None };
        let slot = ring.append(&record).map_err(unusable)?;
        if ring.syncs {
            ring.file.sync_data().map_err(unusable)?;
        } else {
            ring.unsynced.insert(slot, Instant::now());
            self.began.notify_one();
        }
        ring.open.insert(slot);
        Ok(Open { slot, sequence: ring.sequence, record })
    }

    /// Stores the result. A failed write is not reported, because the record then reads as lost, which is
    /// safe.
    pub(crate) fn finish(&self, open: Open, result: Finished) {
        let mut ring = lock(&self.ring);
        let record = Record { result: Some(result), ..open.record };
        // The slot of a long run may be next in line for reuse, so its result goes in a fresh one.
        let _ = if ring.sequence - open.sequence > ring.slots as u64 / 8 {
            ring.append(&record).map(drop)
        } else {
            ring.write(open.slot, open.sequence, &record)
        };
        ring.close(open.slot);
    }

    /// Returns up to `max_bytes` of the file from `offset`, for another guest to [`Self::import`].
    /// The result is empty after the last used slot.
    pub(crate) fn export(&self, offset: u64, max_bytes: usize) -> Result<Vec<u8>, Status> {
        let ring = lock(&self.ring);
        let remaining = position(ring.tags.len()).saturating_sub(offset);
        let mut bytes = vec![0; remaining.min(max_bytes as u64) as usize];
        ring.file.read_exact_at(&mut bytes, offset).map_err(unusable)?;
        Ok(bytes)
    }

    /// Loads the records that another guest exported. This ledger must still be empty.
    pub(crate) fn import(&self, bytes: &[u8]) -> Result<(), Status> {
        let mut ring = lock(&self.ring);
        if ring.sequence > 0 || bytes.len() as u64 > position(ring.slots) {
            return Err(unusable(io::ErrorKind::InvalidInput.into()));
        }
        ring.file.write_all_at(bytes, 0).map_err(unusable)?;
        ring.prepare().map_err(unusable)?;
        ring.load().map_err(unusable)
    }

    /// Records the ids as begun and never finished, which reads as lost.
    pub(crate) fn record_as_lost(&self, ids: impl Iterator<Item = Digest>) -> Result<(), Status> {
        let mut ring = lock(&self.ring);
        for id in ids {
            let record = Record { id, request: ANY_REQUEST, began: SystemTime::now(), result: None };
            ring.append(&record).map_err(unusable)?;
        }
        ring.file.sync_data().map_err(unusable)
    }

    /// Erases the record of a request that turned out to have no effect, so that its id may be used again.
    pub(crate) fn forget(&self, open: Open) {
        let mut ring = lock(&self.ring);
        let _ = ring.write(open.slot, open.sequence, &Record { id: Digest::default(), ..open.record });
        ring.close(open.slot);
    }
}

impl Ring {
    fn prepare(&self) -> io::Result<()> {
        let mut header = [0; MAGIC.len() + 4];
        self.file.read_at(&mut header, 0)?;
        let (magic, mut format) = header.split_at(MAGIC.len());
        if magic == MAGIC {
            return match format.get_u32_le() {
                FORMAT => Ok(()),
                newer => Err(io::Error::other(format!(
                    "this sandbox's ledger has format {newer}, and this Berth reads {FORMAT}; upgrade Berth"
                ))),
            };
        }
        let length = position(self.slots);
        if fallocate(&self.file, FallocateFlags::empty(), 0, length).is_err() {
            self.file.write_all_at(&vec![0; length as usize], 0)?;
        }
        self.file.write_all_at(&[MAGIC.as_slice(), &FORMAT.to_le_bytes()].concat(), 0)
    }

    fn load(&mut self) -> io::Result<()> {
        const BATCH: usize = 1024;
        let mut buffer = vec![0; BATCH * RECORD_BYTES];
        for first in (0..self.slots).step_by(BATCH) {
            let batch = &mut buffer[..BATCH.min(self.slots - first) * RECORD_BYTES];
            self.file.read_exact_at(batch, position(first))?;
            // Slots are used in order, so an unused batch has only unused ones after it.
            if batch.iter().all(|&byte| byte == 0) {
                break;
            }
            for (slot, bytes) in (first..).zip(batch.chunks(RECORD_BYTES)) {
                let (sequence, record) = decode(bytes);
                if sequence > 0 {
                    self.set_tag(slot, &record.id);
                }
                if sequence > self.sequence {
                    self.sequence = sequence;
                    self.next_slot = slot + 1;
                }
            }
        }
        Ok(())
    }

    fn append(&mut self, record: &Record) -> io::Result<usize> {
        let mut candidates = (0..self.slots).map(|step| (self.next_slot + step) % self.slots);
        let slot = candidates.find(|slot| !self.open.contains(slot)).ok_or(io::ErrorKind::StorageFull)?;
        self.write(slot, self.sequence + 1, record)?;
        self.sequence += 1;
        self.next_slot = slot + 1;
        Ok(slot)
    }

    /// Returns whether a sync is due. If so, every slot counts as synced, and the caller must sync the file.
    fn take_unsynced(&mut self) -> bool {
        let is_due = self.unsynced.values().any(|began| began.elapsed() >= SYNC_AFTER);
        if is_due {
            self.unsynced.clear();
        }
        is_due
    }

    fn close(&mut self, slot: usize) {
        self.open.remove(&slot);
        self.unsynced.remove(&slot);
    }

    fn read(&self, slot: usize) -> io::Result<(u64, Record)> {
        let mut bytes = [0; RECORD_BYTES];
        self.file.read_exact_at(&mut bytes, position(slot))?;
        Ok(decode(&bytes))
    }

    fn write(&mut self, slot: usize, sequence: u64, record: &Record) -> io::Result<()> {
        self.file.write_all_at(&encode(sequence, record), position(slot))?;
        self.set_tag(slot, &record.id);
        Ok(())
    }

    fn set_tag(&mut self, slot: usize, id: &Digest) {
        self.tags.resize(self.tags.len().max(slot + 1), 0);
        self.tags[slot] = tag(id);
    }
}

fn position(slot: usize) -> u64 {
    ((slot + 1) * RECORD_BYTES) as u64
}

fn tag(id: &Digest) -> u32 {
    id.as_slice().get_u32_le()
}

fn encode(sequence: u64, record: &Record) -> [u8; RECORD_BYTES] {
    let began = record.began.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let Finished { kind, code, count } = record.result.unwrap_or_default();
    let mut bytes = [0; RECORD_BYTES];
    let mut out = bytes.as_mut_slice();
    out.put_u64_le(sequence);
    out.put_slice(&record.id);
    out.put_slice(&record.request);
    out.put_u64_le(began.as_millis() as u64);
    out.put_slice(&[record.result.is_some().into(), kind, code]);
    out.put_u64_le(count);
    bytes
}

fn decode(mut bytes: &[u8]) -> (u64, Record) {
    let sequence = bytes.get_u64_le();
    let id = bytes.get_u128().to_be_bytes();
    let request = bytes.get_u128().to_be_bytes();
    let began = SystemTime::UNIX_EPOCH + Duration::from_millis(bytes.get_u64_le());
    let finished = bytes.get_u8() != 0;
    let result = Finished { kind: bytes.get_u8(), code: bytes.get_u8(), count: bytes.get_u64_le() };
    (sequence, Record { id, request, began, result: finished.then_some(result) })
}

fn unusable(cause: io::Error) -> Status {
    let message = format!(
        "nothing was done, because the sandbox's ledger cannot be used ({cause}); check the host's disk"
    );
    error(Reason::SandboxFailed, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DONE: Finished = Finished { kind: 1, code: 7, count: 12 };

    fn id(number: u32) -> Digest {
        digest(&[&number.to_le_bytes()])
    }

    fn result_of(ledger: &Ledger, number: u32) -> Option<Option<Finished>> {
        ledger.find(&id(number)).unwrap().map(|record| record.result)
    }

    #[test]
    fn begun_finished_and_forgotten_ids_read_the_same_after_reopening() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("ledger");
        let ledger = Ledger::open(&path).unwrap();
        let size = path.metadata().unwrap().len();
        ledger.begin(id(1), id(100)).unwrap();
        ledger.finish(ledger.begin(id(2), id(200)).unwrap(), DONE);
        ledger.forget(ledger.begin(id(3), id(300)).unwrap());
        for ledger in [ledger, Ledger::open(&path).unwrap()] {
            assert_eq!([1, 2, 3].map(|n| result_of(&ledger, n)), [Some(None), Some(Some(DONE)), None]);
            assert_eq!(ledger.find(&id(2)).unwrap().unwrap().request, id(200));
        }
        assert_eq!(path.metadata().unwrap().len(), size);
    }

    #[test]
    fn the_ring_drops_the_oldest_but_never_a_running_id() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("ledger");
        let ledger = Ledger::open_with(&path, 16).unwrap();
        let long = ledger.begin(id(0), id(0)).unwrap();
        for number in 1..=45 {
            ledger.finish(ledger.begin(id(number), id(0)).unwrap(), DONE);
        }
        assert_eq!(result_of(&ledger, 0), Some(None));
        ledger.finish(long, DONE);

        let ledger = Ledger::open_with(&path, 16).unwrap();
        for number in 46..=50 {
            ledger.finish(ledger.begin(id(number), id(0)).unwrap(), DONE);
        }
        assert_eq!(result_of(&ledger, 0), Some(Some(DONE)));
        assert_eq!(result_of(&ledger, 30), None);
        assert!((38..=50).all(|number| result_of(&ledger, number).is_some()));
    }

    #[test]
    fn a_newer_format_is_refused_and_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("ledger");
        std::fs::write(&path, b"berth-ledger\x02\0\0\0").unwrap();
        let error = Ledger::open(&path).err().unwrap().to_string();
        assert!(error.contains("format 2") && error.contains("upgrade"), "{error}");
        assert_eq!(path.metadata().unwrap().len(), 16);
    }
}
