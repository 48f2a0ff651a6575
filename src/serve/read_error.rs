//! Tells the job why its image cannot be read.

use std::io;
use std::path::Path;

use super::job_stderr;
use crate::report::{Message, message};

pub fn deliver(asker: u32, image: &Path, error: &io::Error) -> io::Result<()> {
    job_stderr::tell(asker, explain(image, error))
}

fn explain(image: &Path, error: &io::Error) -> Message {
    let failure = message!("cannot read the image {}", image.display());
    match error.kind() {
        io::ErrorKind::StaleNetworkFileHandle => failure
            .because("it was replaced or deleted from another node, and NFS then takes it from running jobs")
            .hint("give a new version a new name: on NFS, even `mv` onto the old name ends the jobs that use it"),
        io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => failure
            .because(error)
            .hint("copy or pull the image again, and give a new version a new name while jobs use the old one"),
        _ => failure.because(error).hint("check the file system that holds the image"),
    }
}
