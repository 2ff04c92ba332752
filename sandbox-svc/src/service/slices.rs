//! Cuts the messages of an upload to the size for which the guest has set memory aside.

use berth_proto::{
    limits::CHUNK_BYTES,
    v1::{UploadRequest, UploadTreeRequest, upload_request, upload_tree_request},
};
use bytes::Bytes;

pub(super) trait Sliced: Sized {
    /// Splits a message into several with the same content, none with over [`CHUNK_BYTES`] of data.
    fn sliced(self) -> Vec<Self>;
}

impl Sliced for UploadRequest {
    fn sliced(self) -> Vec<Self> {
        use upload_request::Part::Data;
        let Some(Data(data)) = &self.part else { return vec![self] };
        slices(data).map(|slice| Self { part: Some(Data(slice)) }).collect()
    }
}

impl Sliced for UploadTreeRequest {
    fn sliced(self) -> Vec<Self> {
        use upload_tree_request::Part::Data;
        let Some(Data(data)) = &self.part else { return vec![self] };
        slices(data).map(|slice| Self { part: Some(Data(slice)) }).collect()
    }
}

fn slices(data: &Bytes) -> impl Iterator<Item = Bytes> {
    data.chunks(CHUNK_BYTES).map(|chunk| data.slice_ref(chunk))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_message_is_cut_and_loses_nothing() {
        let message =
            |length| UploadRequest { part: Some(upload_request::Part::Data(vec![7; length].into())) };
        assert!(message(2 * CHUNK_BYTES + 1).sliced() == [CHUNK_BYTES, CHUNK_BYTES, 1].map(message));
    }
}
