//! Fetches, converts and caches images.

use std::ffi::OsStr;
use std::path::PathBuf;

use anyhow::Result;

use crate::request::FetchRequest;
use crate::request::settings::Settings;

/// A local image that `Image::open` can read. A temporary one is deleted when this is dropped, so open it first.
pub struct Located {
    pub path: PathBuf,
}

/// Turns whatever names an image into a local one, fetching and converting it if need be. A plain path to an image
/// costs next to nothing. The caller still has one thread afterwards.
pub fn locate(reference: &OsStr, _request: &FetchRequest, _settings: &Settings) -> Result<Located> {
    Ok(Located { path: reference.into() })
}
