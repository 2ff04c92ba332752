//! Decodes a guest's replies within bounds. A limit on bytes is not enough: two bytes on the wire
//! can be an entry that takes a hundred in memory.

use std::marker::PhantomData;

use berth_proto::limits;
use bytes::{Buf, Bytes};
use prost::{
    Message,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};
use tonic::{
    Status,
    codec::{BufferSettings, Codec, DecodeBuf, Decoder},
};
use tonic_prost::ProstEncoder;

use super::errors::{misbehaved, to_status};
use crate::domain::CallError;

/// How large one reply may be.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    pub(super) bytes: usize,
    fields: usize,
    /// The tags that lead to a nested message with a repeated field, whose fields count too.
    nested: &'static [u32],
}

impl Bounds {
    pub(crate) const SMALL: Self = Self { bytes: 64 << 10, fields: 1024, nested: &[] };
    pub(crate) const TUNNEL: Self = Self { bytes: limits::CHUNK_BYTES + 64, fields: 16, nested: &[] };
    /// The bounds for a listing, a search, a page of a file or a chunk.
    pub(crate) const FILES: Self = Self { bytes: 4 << 20, fields: 200_000, nested: &[] };
    /// The bounds for a reply whose first field is one or more processes.
    pub(crate) const PROCESSES: Self =
        Self { bytes: 4 << 20, fields: 32 * limits::PROCESSES, nested: &[1, 7] };
    /// The bounds for streamed output. At worst, each byte of a chunk is a piece of output of its own.
    pub(crate) const ATTACH: Self = Self {
        bytes: 24 * limits::CHUNK_BYTES + limits::CELL_RESULT_BYTES,
        fields: limits::CHUNK_BYTES + 1024,
        nested: &[2, 7],
    };
    /// The bounds for a command's whole output. The guest keeps at most one piece for every eight bytes
    /// that the output may take.
    pub(crate) const RUN: Self = Self {
        bytes: 3 * limits::OUTPUT_BYTES + limits::CELL_RESULT_BYTES + limits::CELL_ERROR_BYTES,
        fields: limits::OUTPUT_BYTES / 8 + limits::CELL_RESULTS + 1024,
        nested: &[1, 7],
    };
}

pub(super) struct BoundedCodec<Q, R>(Bounds, PhantomData<fn(Q) -> R>);

impl<Q, R> BoundedCodec<Q, R> {
    pub(super) fn new(bounds: Bounds) -> Self {
        Self(bounds, PhantomData)
    }
}

impl<Q: Message + 'static, R: Message + Default + 'static> Codec for BoundedCodec<Q, R> {
    type Encode = Q;
    type Decode = R;
    type Encoder = ProstEncoder<Q>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(BufferSettings::default())
    }

    fn decoder(&mut self) -> Self {
        Self::new(self.0)
    }
}

impl<Q, R: Message + Default> Decoder for BoundedCodec<Q, R> {
    type Item = R;
    type Error = Status;

    fn decode(&mut self, source: &mut DecodeBuf<'_>) -> Result<Option<R>, Status> {
        let bytes = source.copy_to_bytes(source.remaining());
        decode(bytes, self.0).map(Some).map_err(to_status)
    }
}

fn decode<R: Message + Default>(bytes: Bytes, bounds: Bounds) -> Result<R, CallError> {
    match count_fields(&bytes, bounds.nested) {
        Some(count) if count <= bounds.fields => {
            R::decode(bytes).map_err(|_| misbehaved("a malformed reply"))
        }
        _ => Err(misbehaved("a malformed or oversized reply")),
    }
}

/// Counts the fields of `message`, and those of the nested messages to which the tags in `nested` lead.
/// Returns `None` if the message is malformed.
pub(crate) fn count_fields(mut message: &[u8], nested: &[u32]) -> Option<usize> {
    let mut count = 0;
    while !message.is_empty() {
        count += 1;
        match (decode_key(&mut message).ok()?, nested) {
            ((tag, WireType::LengthDelimited), [first, deeper @ ..]) if tag == *first => {
                let length = decode_varint(&mut message).ok()?;
                let length = usize::try_from(length).ok()?;
                let inner = message.split_off(..length)?;
                count += count_fields(inner, deeper)?;
            }
            ((tag, kind), _) => skip_field(kind, tag, &mut message, DecodeContext::default()).ok()?,
        }
    }
    Some(count)
}

#[cfg(test)]
mod tests {
    use berth_fuzz::Rng;
    use berth_proto::{
        destroyed, error, error_with_hint,
        guest::HelloResponse,
        reason_of, retry_hint, says_destroyed,
        v1::{
            AttachResponse, End, GrepResponse, ListProcessesResponse, Match, Notice, Output, Process, Reason,
            RunResponse, output::Piece,
        },
    };

    use super::*;
    use crate::guest_rpc::errors::translate;

    #[test]
    fn counts_entries_at_every_depth_that_can_repeat() {
        let process = Some(Process {
            end: Some(End { notices: vec![Notice::default(); 500], ..End::default() }),
            ..Process::default()
        });
        let output = vec![Output::default(); 30];
        let run = RunResponse {
            repeated: false,
            process: process.clone(),
            output: output.clone(),
            cell_output: vec![],
        }
        .encode_to_vec();
        assert_eq!(count_fields(&run, Bounds::RUN.nested), Some(532));
        assert_eq!(
            count_fields(
                &AttachResponse { process, output, cell_output: vec![] }.encode_to_vec(),
                Bounds::ATTACH.nested
            ),
            Some(532)
        );
        assert_eq!(count_fields(&run[..100], Bounds::RUN.nested), None);
    }

    /// Empty entries and groups, and the keys of fields that the samples nest.
    const WORDS: &[&str] =
        &["\n\0", "\x12\0", "\x2a\0", "\x3a\x02\x2a\0", "\x0b", "\x0c", "\x08\x01", "\x7b\x7c"];

    /// `entries` counts what the reply holds in lists, which is what takes memory.
    fn check<R: Message + Default + PartialEq + std::fmt::Debug>(
        rng: &mut Rng,
        sample: &R,
        bounds: Bounds,
        entries: impl Fn(&R) -> usize,
    ) -> bool {
        // Two encodings in a row are one message, with their lists joined.
        let mut bytes = sample.encode_to_vec().repeat(rng.below(3));
        bytes.extend(rng.mutate(&sample.encode_to_vec(), WORDS));
        let bounds = Bounds { fields: 1 + rng.below(200), ..bounds };
        let unbounded = R::decode(&bytes[..]).ok();
        let roomy = Bounds { fields: bytes.len(), ..bounds };
        assert_eq!(decode::<R>(bytes.clone().into(), roomy).ok(), unbounded);
        match decode::<R>(bytes.into(), bounds) {
            Ok(ref reply) => assert!(entries(reply) <= bounds.fields, "{reply:?}"),
            Err(refusal) => {
                assert_eq!(refusal.reason(), Reason::SandboxFailed);
                return false;
            }
        }
        true
    }

    #[test]
    fn fuzz_a_guests_replies() {
        let notices = |process: &Process| process.end.as_ref().map_or(0, |end| end.notices.len());
        berth_fuzz::run(2000, |rng| {
            let end = End { notices: vec![Notice::default(); rng.below(100)], ..End::default() };
            let one = Process { id: "id".into(), end: Some(end), ..Process::default() };
            let output = vec![Output { offset: 3, piece: Some(Piece::Stdout("ab".into())) }; rng.below(30)];
            let process = Some(one.clone());
            match rng.below(5) {
                0 => check(
                    rng,
                    &RunResponse { repeated: true, process, output, cell_output: vec![] },
                    Bounds::RUN,
                    |reply| reply.output.len() + reply.process.iter().map(notices).sum::<usize>(),
                ),
                1 => check(
                    rng,
                    &AttachResponse { process, output, cell_output: vec![] },
                    Bounds::ATTACH,
                    |reply| reply.output.len() + reply.process.iter().map(notices).sum::<usize>(),
                ),
                2 => {
                    let sample = ListProcessesResponse { processes: vec![one; 2] };
                    check(rng, &sample, Bounds::PROCESSES, |reply| {
                        reply.processes.iter().map(|process| 1 + notices(process)).sum()
                    })
                }
                3 => {
                    let matches = vec![Match { path: "/漢".into(), ..Match::default() }; 40];
                    let sample = GrepResponse { matches, ..GrepResponse::default() };
                    check(rng, &sample, Bounds::FILES, |reply| reply.matches.len())
                }
                _ => {
                    let sample =
                        HelloResponse { capabilities: vec!["files".into(); 40], ..Default::default() };
                    check(rng, &sample, Bounds::FILES, |reply| reply.capabilities.len())
                }
            }
        });
    }

    #[test]
    fn fuzz_a_guests_errors() {
        let samples = [
            error(Reason::DiskFull, "full"),
            error(Reason::Unauthenticated, "who"),
            error_with_hint(Reason::SandboxBusy, "wait", Some(std::time::Duration::from_hours(9))),
            destroyed("gone"),
        ];
        berth_fuzz::run(2000, |rng| {
            let sample = rng.pick(&samples);
            let message = rng.mutate_text("漢 €", &["é"]);
            let details = rng.mutate(sample.details(), WORDS);
            let sent = Status::with_details((rng.below(17) as i32).into(), message, details.into());
            let passed = Status::from(translate(&sent, rng.one_in(2)));
            let reason = reason_of(&passed).unwrap();
            assert!(!matches!(
                reason,
                Reason::Unauthenticated | Reason::SandboxNotFound | Reason::RateLimited
            ));
            assert_eq!(passed.code(), error(reason, "").code());
            assert!(
                passed.message().len() <= 1200 && retry_hint(&passed).is_none() && !says_destroyed(&passed)
            );
            reason_of(&sent) == Some(reason)
        });
    }
}
