//! Decodes a guest's replies within bounds. A limit on bytes is not enough: two bytes on the wire
//! can be an entry that takes a hundred in memory.

use std::marker::PhantomData;

use berth_proto::limits;
use bytes::Buf;
use prost::{
    Message,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};
use tonic::{
    Status,
    codec::{BufferSettings, Codec, DecodeBuf, Decoder},
};
use tonic_prost::ProstEncoder;

use super::misbehaved;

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
    /// A listing, a search, a page or a chunk.
    pub(crate) const FILES: Self = Self { bytes: 4 << 20, fields: 200_000, nested: &[] };
    /// Replies whose first field is one or more processes.
    pub(crate) const PROCESSES: Self =
        Self { bytes: 4 << 20, fields: 32 * limits::PROCESSES, nested: &[1, 7] };
    /// At worst each byte of a chunk is a piece of its own.
    pub(crate) const ATTACH: Self =
        Self { bytes: 24 * limits::CHUNK_BYTES, fields: limits::CHUNK_BYTES + 1024, nested: &[2, 7] };
    /// The guest keeps at most one piece for every eight bytes of room.
    pub(crate) const RUN: Self =
        Self { bytes: 3 * limits::OUTPUT_BYTES, fields: limits::OUTPUT_BYTES / 8 + 1024, nested: &[1, 7] };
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
        match count_fields(&bytes, self.0.nested) {
            Some(count) if count <= self.0.fields => {
                R::decode(bytes).map(Some).map_err(|_| misbehaved("a malformed reply"))
            }
            _ => Err(misbehaved("a malformed or oversized reply")),
        }
    }
}

fn count_fields(mut message: &[u8], nested: &[u32]) -> Option<usize> {
    let mut count = 0;
    while !message.is_empty() {
        count += 1;
        match (decode_key(&mut message).ok()?, nested) {
            ((tag, WireType::LengthDelimited), [first, deeper @ ..]) if tag == *first => {
                let length = decode_varint(&mut message).ok()?;
                count += count_fields(message.split_off(..length.try_into().ok()?)?, deeper)?;
            }
            ((tag, kind), _) => skip_field(kind, tag, &mut message, DecodeContext::default()).ok()?,
        }
    }
    Some(count)
}

#[cfg(test)]
mod tests {
    use berth_proto::v1::{AttachResponse, End, Notice, Output, Process, RunResponse};

    use super::*;

    #[test]
    fn counts_entries_at_every_depth_that_can_repeat() {
        let process = Some(Process {
            end: Some(End { notices: vec![Notice::default(); 500], ..End::default() }),
            ..Process::default()
        });
        let output = vec![Output::default(); 30];
        let run =
            RunResponse { repeated: false, process: process.clone(), output: output.clone() }.encode_to_vec();
        assert_eq!(count_fields(&run, Bounds::RUN.nested), Some(532));
        assert_eq!(
            count_fields(&AttachResponse { process, output }.encode_to_vec(), Bounds::ATTACH.nested),
            Some(532)
        );
        assert_eq!(count_fields(&run[..100], Bounds::RUN.nested), None);
    }
}
