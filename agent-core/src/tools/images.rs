//! Makes an image file into a block that providers take.

use crate::{Block, backend::Bytes};

/// Up to this size, a file that cannot be checked is sent as it is. If a provider refuses it, it is left out.
const UNCHECKED_BYTES: usize = if cfg!(feature = "documents") { 512_000 } else { 3_700_000 };

/// Returns the format by the content, if it is one that models take. Servers refuse an image that is misnamed.
pub(crate) fn media_type(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}

/// Returns the block and a few words on the image, or else why it cannot be shown. It returns `None` if the file is
/// no image.
pub(crate) async fn fit(bytes: Bytes) -> Option<Result<(Block, String), String>> {
    let unchecked = media_type(&bytes).filter(|_| bytes.len() <= UNCHECKED_BYTES);
    let as_it_is = |media_type: &str| Ok((Block::image(media_type, &bytes), media_type.into()));
    #[cfg(feature = "documents")]
    match crate::documents::image(bytes.clone()).await? {
        Ok((file, size)) => {
            media_type(&file).map(|kind| Ok((Block::image(kind, &file), format!("{kind}, {size}"))))
        }
        Err(cause) => Some(unchecked.map_or(Err(cause), as_it_is)),
    }
    #[cfg(not(feature = "documents"))]
    media_type(&bytes).map(|_| unchecked.map_or(Err("it is over 3.7 MB; make it smaller".into()), as_it_is))
}
