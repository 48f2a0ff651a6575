//! The check before exec.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::image::Image;
use crate::request::CudaCheck;

pub struct Launch<'a> {
    pub image: &'a Image,
    /// Empty for a runscript or a shell.
    pub command: &'a [OsString],
    /// The kernel module's version, such as `580.178.04`.
    pub driver: &'a str,
    /// The model names of the job's GPUs. Empty if they are not known.
    pub gpus: &'a [String],
    /// With `Off` there is no objection, but the driver's libraries are still chosen.
    pub check: CudaCheck,
    /// Where the container differs from the image: the targets of the user's binds, and `/` for an overlay.
    pub covered: &'a [PathBuf],
}

#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Decision {
    /// Why the launch must stop, with its hints. Only under `CudaCheck::Enforce`.
    pub refusal: Option<String>,
    pub warning: Option<String>,
    /// The image's forward-compatibility libraries, to be loaded in place of the host's of the same soname.
    pub compat: Vec<Library>,
    /// Stubs and other drivers in the image. Each must be covered by the library of that soname that the job loads.
    pub shadows: Vec<Library>,
    /// Lines for `--dry-run`.
    pub explanation: Vec<String>,
}

/// A driver library in the image.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Library {
    /// The name that programs ask for, such as `libcuda.so.1`.
    pub soname: String,
    /// The regular file: absolute in the image, and free of links.
    pub path: PathBuf,
}

/// Never fails, prints nothing and starts no thread: what cannot be read is no reason to stop a job.
pub fn decide(_launch: &Launch) -> Decision {
    Decision::default()
}
