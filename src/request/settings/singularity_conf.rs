//! The `bind path` lines of a site's `apptainer.conf`, on which its users' scripts rely without knowing it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::format::text;
use crate::report::{self, message};
use crate::request::bind::Bind;

const USUAL_FILES: [&str; 4] = [
    "/etc/apptainer/apptainer.conf",
    "/usr/local/etc/apptainer/apptainer.conf",
    "/etc/singularity/singularity.conf",
    "/usr/local/etc/singularity/singularity.conf",
];

pub fn find(chosen: Option<PathBuf>) -> Option<PathBuf> {
    match chosen {
        Some(file) => Some(file).filter(|file| !file.as_os_str().is_empty()),
        None => USUAL_FILES.iter().map(PathBuf::from).find(|file| std::fs::File::open(file).is_ok()),
    }
}

pub fn read_binds(file: &Path) -> Result<Vec<Bind>> {
    let bytes = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    let mut binds = Vec::new();
    for (index, line) in text::normalise(&bytes).split(|&byte| byte == b'\n').enumerate() {
        let value = line.trim_ascii().strip_prefix(b"bind path").and_then(|rest| rest.trim_ascii().strip_prefix(b"="));
        match value.map(|list| Bind::parse_list(OsStr::from_bytes(list.trim_ascii()))) {
            Some(Ok(found)) => binds.extend(found),
            // The file is another program's, and the user cannot mend it.
            Some(Err(error)) => {
                report::warning(message!("{}: line {} is skipped", file.display(), index + 1).because(error))
            }
            None => {}
        }
    }
    Ok(binds)
}
