//! Decompression of whole blocks.
