//! Text files as editors save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

use crate::report::{Message, message};

/// Unless a kind of file has a lower limit of its own.
pub const MAX_MEBIBYTES: u64 = 16;

/// Drops a UTF-8 byte-order mark and turns CRLF into LF. Only for what people edit.
pub fn normalise(bytes: &[u8]) -> Vec<u8> {
    let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
    let ends_line = |index: usize| bytes[index] == b'\r' && matches!(bytes.get(index + 1), Some(b'\n') | None);
    (0..bytes.len()).filter(|&index| !ends_line(index)).map(|index| bytes[index]).collect()
}

/// Reads a user's text file, normalised. It may be a pipe.
pub fn read(path: &Path) -> Result<String> {
    read_at_most(path, MAX_MEBIBYTES)
}

pub fn read_at_most(path: &Path, mebibytes: u64) -> Result<String> {
    let (mut bytes, limit) = (Vec::new(), mebibytes << 20);
    let outcome = File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes));
    outcome.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= limit, "{} is longer than {mebibytes} MiB", path.display());
    String::from_utf8(normalise(&bytes)).map_err(|error| {
        let line = line_at(error.as_bytes(), error.utf8_error().valid_up_to());
        message!("{}: line {line}: not UTF-8 text", path.display()).hint("save the file again as UTF-8").into()
    })
}

/// The number of the line that holds this byte, from 1.
pub fn line_at(text: impl AsRef<[u8]>, offset: usize) -> usize {
    1 + text.as_ref().iter().take(offset).filter(|&&byte| byte == b'\n').count()
}

/// A mistake comes with its line.
pub fn parse_toml<T: DeserializeOwned>(text: &str) -> Result<T, (usize, Message)> {
    toml::from_str(text)
        .map_err(|error| (line_at(text, error.span().unwrap_or_default().start), error.message().into()))
}
