//! Calls whose messages are encoded already, for the console's gateway.

use bytes::{Buf, BufMut, Bytes};
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use tonic::{
    Request, Status,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};

use crate::{Client, Error, Result};

impl Client {
    /// Calls the method at `path` once, and streams its replies. It is only for Berth's own crates.
    #[doc(hidden)]
    pub async fn call_encoded(
        &self,
        path: &str,
        request: Bytes,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        let connection = self.connection.clone();
        let path = path.parse().map_err(|_| Error::malformed("path"))?;
        let mut grpc = connection.untyped();
        let call = async {
            grpc.ready().await.map_err(|cause| Status::unavailable(cause.to_string()))?;
            grpc.server_streaming(Request::new(request), path, Encoded).await
        };
        Ok(connection.once(call).await?.map_err(move |status| connection.error(&status)).boxed())
    }
}

struct Encoded;

impl Codec for Encoded {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        out.put(message);
        Ok(())
    }
}

impl Decoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, source: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(source.copy_to_bytes(source.remaining())))
    }
}
