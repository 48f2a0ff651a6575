//! Text files as editors save them.

use std::path::Path;

use anyhow::{Context, Result};

use crate::report::message;

/// Drops a UTF-8 byte-order mark and turns CRLF into LF.
pub fn normalise(bytes: &[u8]) -> Vec<u8> {
    let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
    let ends_line = |index: usize| bytes[index] == b'\r' && matches!(bytes.get(index + 1), Some(b'\n') | None);
    (0..bytes.len()).filter(|&index| !ends_line(index)).map(|index| bytes[index]).collect()
}

/// Reads a user's text file, normalised.
pub fn read(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    String::from_utf8(normalise(&bytes))
        .map_err(|_| message!("{} is not UTF-8 text", path.display()).hint("save it again as UTF-8").into())
}
