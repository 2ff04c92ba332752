//! Hands a tar on in chunks while it is being written.

use std::io::{self, BufWriter, Write};

/// Runs `work`, and passes what it writes to `send` in chunks of up to `chunk_bytes`. `send` returns false once
/// nobody reads them any more. If `work` fails, its last chunk is withheld, so that no reader gets a tar's end marker.
pub fn in_chunks<T, E>(
    chunk_bytes: usize,
    send: impl FnMut(&[u8]) -> bool,
    work: impl FnOnce(&mut dyn Write) -> Result<T, E>,
) -> Result<T, E> {
    let mut out = BufWriter::with_capacity(chunk_bytes, Chunks { chunk_bytes, send });
    let done = work(&mut out);
    if done.is_ok() {
        // This fails only if the reader has gone, and then there is nobody to tell.
        let _ = out.flush();
    }
    drop(out.into_parts());
    done
}

struct Chunks<F> {
    chunk_bytes: usize,
    send: F,
}

impl<F: FnMut(&[u8]) -> bool> Write for Chunks<F> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let chunk = &data[..data.len().min(self.chunk_bytes)];
        if (self.send)(chunk) { Ok(chunk.len()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
