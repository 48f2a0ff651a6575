//! Decompression of whole blocks.

use std::cell::RefCell;
use std::io;

use liblzma::stream::{Action, Status, Stream};

/// A block is at most 1 MiB, and so is the dictionary that it needs. Some writers ask for xz's default of 64 MiB anyway.
const LZMA_MEMORY_LIMIT: u64 = 80 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    /// What SquashFS calls gzip: a zlib stream.
    Gzip,
    Lzma,
    Lzo,
    Xz,
    Lz4,
    Zstd,
}

thread_local! {
    static INFLATER: RefCell<libdeflater::Decompressor> = RefCell::default();
    static ZSTD: RefCell<zstd::zstd_safe::DCtx<'static>> = RefCell::default();
}

impl Codec {
    pub fn name(self) -> &'static str {
        match self {
            Codec::Gzip => "gzip",
            Codec::Lzma => "lzma",
            Codec::Lzo => "lzo",
            Codec::Xz => "xz",
            Codec::Lz4 => "lz4",
            Codec::Zstd => "zstd",
        }
    }

    /// The content of one block, which must not exceed `limit` bytes.
    pub fn decompress(self, packed: &[u8], limit: usize) -> io::Result<Vec<u8>> {
        let mut plain = vec![0; limit];
        let length = match self {
            Codec::Gzip => INFLATER.with_borrow_mut(|inflater| inflater.zlib_decompress(packed, &mut plain).ok()),
            Codec::Lzma => unpack_lzma(Stream::new_lzma_decoder(LZMA_MEMORY_LIMIT).ok(), packed, &mut plain),
            Codec::Lzo => lzokay::decompress::decompress(packed, &mut plain).ok(),
            Codec::Xz => unpack_lzma(Stream::new_stream_decoder(LZMA_MEMORY_LIMIT, 0).ok(), packed, &mut plain),
            Codec::Lz4 => lz4_flex::block::decompress_into(packed, &mut plain).ok(),
            Codec::Zstd => ZSTD.with_borrow_mut(|context| context.decompress(plain.as_mut_slice(), packed).ok()),
        };
        let damaged = || io::Error::new(io::ErrorKind::InvalidData, format!("a block is not valid {}", self.name()));
        plain.truncate(length.ok_or_else(damaged)?);
        Ok(plain)
    }
}

fn unpack_lzma(stream: Option<Stream>, packed: &[u8], plain: &mut [u8]) -> Option<usize> {
    let mut stream = stream?;
    loop {
        let (taken, given) = (stream.total_in() as usize, stream.total_out() as usize);
        if stream.process(&packed[taken..], &mut plain[given..], Action::Run).ok()? == Status::StreamEnd {
            return Some(stream.total_out() as usize);
        }
        if (stream.total_in() as usize, stream.total_out() as usize) == (taken, given) {
            return None;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ALL: [Codec; 6] = [Codec::Gzip, Codec::Lzma, Codec::Lzo, Codec::Xz, Codec::Lz4, Codec::Zstd];

    #[test]
    fn a_block_that_grows_past_its_limit_is_refused() {
        let plain = [7; 5000];
        let packed =
            [(Codec::Zstd, zstd::bulk::compress(&plain, 1).unwrap()), (Codec::Lz4, lz4_flex::block::compress(&plain))];
        for (codec, packed) in packed {
            assert_eq!(codec.decompress(&packed, 5000).unwrap(), plain);
            assert_eq!(codec.decompress(&packed, 4999).unwrap_err().kind(), io::ErrorKind::InvalidData);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn noise_never_yields_more_than_the_limit(noise in prop::collection::vec(any::<u8>(), 0..200)) {
            for codec in ALL {
                prop_assert!(codec.decompress(&noise, 512).map_or(true, |plain| plain.len() <= 512));
            }
        }
    }
}
