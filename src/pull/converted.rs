//! A finished image file on its way to a name.

use std::path::Path;

use anyhow::Result;

use super::archive::{self, Archive};
use super::convert::{self, Conversion};
use super::{Fetch, IMAGE_MODE};
use crate::cache::atomic_file::AtomicFile;
use crate::image::Image;
use crate::image::content::Content;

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
        let converted = AtomicFile::create(folder, IMAGE_MODE)?;
        if archive::is_archive(&file.path(), false) {
            Archive { path: file.path(), selector: None, prefers_oci: false }.convert(fetch, &converted, conversion)?;
        } else {
            let name = Path::new("the download");
            let content = Content::of_unnamed(file.region()?, name)?;
            let keeps_packing = conversion.is_default() || conversion.is_brief && !conversion.fixes_permissions;
            if keeps_packing && !content.is_oci_sif() {
                return Ok(Converted { file, version });
            }
            convert::from_image(&Image::of_content(content, name)?, &converted, conversion)?;
        }
        Ok(Converted { file: converted, version })
    }
}
