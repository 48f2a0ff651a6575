//! Where `tests/tools/setup` put the tools and fixtures.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// A path in the checkout. The test account may be unable to read it: copy it into a scratch folder first.
pub fn repository(path: impl AsRef<Path>) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A path in the tools' folder, such as `bash.sif` or `cuda/lib`. Scripts know the folder as `$TOOLS`.
pub fn tool(path: impl AsRef<Path>) -> PathBuf {
    folder().join(path)
}

/// One of the images that `tests/tools/make-fixtures` builds. Scripts know their folder as `$IMG`.
pub fn fixture(name: impl AsRef<Path>) -> PathBuf {
    tool("fixtures").join(name)
}

/// Real Apptainer, which scripts know as `$REAL_APPTAINER`. On their `PATH`, `apptainer` is gpurun.
pub fn apptainer() -> PathBuf {
    tool("apptainer/bin/apptainer")
}

pub(super) fn folder() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let output = Command::new(repository("tests/tools/where")).output().unwrap();
        String::from_utf8(output.stdout).unwrap().trim_end().into()
    });
    &FOLDER
}

/// The folders that every job searches, after the one that holds gpurun.
pub(super) const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";
