//! Scales an image to what providers take.

use std::io::Cursor;

use image::{
    DynamicImage, ImageDecoder, ImageFormat, ImageReader, ImageResult, codecs::jpeg::JpegEncoder,
    metadata::Orientation,
};

/// Anthropic takes no longer side in a request with many images, and every provider scales to about this.
const LONGEST_SIDE: u32 = 2000;
/// Every request repeats the image, and a request may take 20 MB at some providers.
const MOST_BYTES: usize = 1_000_000;
const TAKEN: [ImageFormat; 4] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::Gif, ImageFormat::WebP];

pub(super) fn is_image(bytes: &[u8]) -> bool {
    image::guess_format(bytes).is_ok_and(|format| format.reading_enabled())
}

/// Returns the file to send, and a few words on its size.
pub(super) fn fit(bytes: &[u8]) -> Result<(Vec<u8>, String), String> {
    scale(bytes).map_err(|cause| format!("it is a damaged or unusual image ({cause})"))
}

fn scale(bytes: &[u8]) -> ImageResult<(Vec<u8>, String)> {
    let format = image::guess_format(bytes)?;
    let mut decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder()?;
    // A camera stores a photograph as its sensor saw it, and providers ignore the note that says which way is up.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut image = DynamicImage::from_decoder(decoder)?;
    let is_small = image.width().max(image.height()) <= LONGEST_SIDE;
    let mut size = format!("{}x{} pixels", image.width(), image.height());
    if is_small
        && bytes.len() <= MOST_BYTES
        && TAKEN.contains(&format)
        && orientation == Orientation::NoTransforms
    {
        return Ok((bytes.into(), size));
    }
    if !is_small {
        image = image.thumbnail(LONGEST_SIDE, LONGEST_SIDE);
    }
    image.apply_orientation(orientation);
    size += &format!(", shown at {}x{}", image.width(), image.height());
    // The text in a screenshot or a chart stays sharper in a PNG.
    if format != ImageFormat::Jpeg {
        let mut png = Cursor::new(Vec::new());
        image.to_rgba8().write_to(&mut png, ImageFormat::Png)?;
        if png.get_ref().len() <= MOST_BYTES {
            return Ok((png.into_inner(), size));
        }
    }
    let opaque = on_white(image);
    let mut jpeg = Vec::new();
    for quality in [85, 60, 30] {
        jpeg.clear();
        opaque.write_with_encoder(JpegEncoder::new_with_quality(&mut jpeg, quality))?;
        if jpeg.len() <= MOST_BYTES {
            break;
        }
    }
    Ok((jpeg, size))
}

/// A JPEG has no transparency, and a transparent pixel is usually black underneath.
fn on_white(image: DynamicImage) -> image::RgbImage {
    if !image.color().has_alpha() {
        return image.into_rgb8();
    }
    let mut white = image::RgbaImage::from_pixel(image.width(), image.height(), image::Rgba([255; 4]));
    image::imageops::overlay(&mut white, &image.into_rgba8(), 0, 0);
    DynamicImage::from(white).into_rgb8()
}
