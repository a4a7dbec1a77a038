//! Decompresses text to its very end.
//!
//! Parallel compressors, and Collet's own writes, put many frames in one file. DataFusion's decoders, but for gzip's,
//! would stop after the first without a word.

use std::io;

use async_compression::tokio::bufread::{BzDecoder, GzipDecoder, XzDecoder, ZstdDecoder};
use bytes::Bytes;
use datafusion::common::parsers::CompressionTypeVariant;
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use tokio_util::io::{ReaderStream, StreamReader};

const CHUNK_BYTES: usize = 64 << 10;

type Chunks = BoxStream<'static, Result<Bytes>>;

pub fn decompress(compression: FileCompressionType, stored: Chunks) -> Chunks {
    // The decoders have this method in common, but no trait.
    macro_rules! all_frames {
        ($decoder:ident) => {{
            let mut decoder = $decoder::new(StreamReader::new(stored.map_err(io::Error::other)));
            decoder.multiple_members(true);
            ReaderStream::with_capacity(decoder, CHUNK_BYTES).map_err(unwrapped).boxed()
        }};
    }
    match compression.get_variant() {
        CompressionTypeVariant::UNCOMPRESSED => stored,
        CompressionTypeVariant::GZIP => all_frames!(GzipDecoder),
        CompressionTypeVariant::BZIP2 => all_frames!(BzDecoder),
        CompressionTypeVariant::XZ => all_frames!(XzDecoder),
        CompressionTypeVariant::ZSTD => all_frames!(ZstdDecoder),
    }
}

/// A store's error comes out as it went in.
fn unwrapped(error: io::Error) -> DataFusionError {
    error.downcast().unwrap_or_else(DataFusionError::from)
}

#[cfg(test)]
mod tests {
    use futures::stream;

    use super::*;

    #[tokio::test]
    async fn every_frame_is_read() {
        for name in ["gzip", "bzip2", "xz", "zstd"] {
            let compression: FileCompressionType = name.parse().unwrap();
            let frame = |text| compression.convert_to_compress_stream(stream::iter([Ok(Bytes::from(text))]).boxed());
            let stored = frame("one\n").unwrap().chain(frame("two\n").unwrap()).boxed();
            let text: Vec<_> = decompress(compression, stored).try_collect().await.unwrap();
            assert_eq!(text.concat(), b"one\ntwo\n", "{name}");
        }
    }
}
