//! A finished image file on its way to a name.

use std::path::Path;

use anyhow::{Result, anyhow};

use super::archive::{self, Archive};
use super::convert::{self, Conversion};
use super::{Fetch, IMAGE_MODE};
use crate::cache::atomic_file::AtomicFile;
use crate::image::content::Content;
use crate::image::{self, Image};

pub struct Converted {
    pub file: AtomicFile,
    /// Tells it from the source's other versions.
    pub version: String,
}

impl Converted {
    /// A downloaded image is kept as it is, with its signatures, unless it cannot run so or is to be packed anew.
    pub fn from_download(
        file: AtomicFile,
        version: String,
        fetch: &Fetch,
        folder: &Path,
        conversion: Conversion,
    ) -> Result<Converted> {
        let path = file.path();
        let unnamed =
            |error: anyhow::Error| anyhow!(format!("{error:#}").replace(&*path.to_string_lossy(), "the download"));
        let is_archive = archive::is_archive(&path, false);
        if !is_archive {
            Content::open(&path).map_err(unnamed)?;
        }
        let keeps_packing = conversion.is_default() || conversion.is_brief && !conversion.fixes_permissions;
        if keeps_packing && !is_archive && !image::is_oci_sif(&path) {
            return Ok(Converted { file, version });
        }
        let converted = AtomicFile::create(folder, IMAGE_MODE)?;
        if is_archive {
            Archive { path: path.clone(), selector: None, prefers_oci: false }.convert(fetch, &converted, conversion)
        } else {
            Image::open(&path).and_then(|image| convert::from_image(&image, &converted, conversion))
        }
        .map_err(unnamed)?;
        Ok(Converted { file: converted, version })
    }
}
