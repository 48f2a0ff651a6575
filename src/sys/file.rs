//! Opens a path that may name anything.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Opens a regular file for reading, and gives its size. Anything else is `InvalidInput`.
pub fn open_regular(path: &Path) -> io::Result<(File, u64)> {
    let size = |status: std::fs::Metadata| match status.is_file() {
        true => Ok(status.len()),
        false => Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file")),
    };
    // Opening a device can have effects, so look first. A FIFO that takes the name meanwhile must not block.
    size(path.metadata()?)?;
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    size(file.metadata()?).map(|size| (file, size))
}
