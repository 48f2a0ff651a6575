//! SingularityCE's OCI-SIF: an OCI layout whose blobs are a SIF's objects, and whose layers are file systems.

use anyhow::{Context, Result, ensure};

use super::content::SifFile;
use super::{Volume, diagnose};
use crate::format::oci::{self, Configuration, Descriptor as Blob};
use crate::format::sif::{Descriptor, kind};
use crate::report::message;

pub struct OciImage {
    /// Lowest first.
    pub layers: Vec<Volume>,
    pub config: Vec<u8>,
    pub architecture: Option<String>,
}

/// `None` if the file is no OCI-SIF.
pub fn open(file: &SifFile) -> Result<Option<OciImage>> {
    let Some(index) = file.sif.find(kind::OCI_INDEX, None) else { return Ok(None) };
    let damaged =
        |error: anyhow::Error| diagnose::damaged(&file.path, message!("it is a damaged OCI-SIF").because(error));
    let find = |blob: &Blob| -> Result<&Descriptor> {
        let digest = &blob.digest;
        let is_wanted = |object: &&Descriptor| object.kind == kind::OCI_BLOB && object.extra == digest.as_bytes();
        file.sif.objects.iter().find(is_wanted).with_context(|| format!("it is without its blob {digest}"))
    };
    let manifest = oci::find_manifest(file.content(index)?, |entries| {
        // Signatures come after the image, and have no platform.
        let is_native = |entry: &&Blob| entry.platform.iter().any(|it| it.architecture == oci::native());
        let chosen = entries.iter().find(is_native).or(entries.first()).context("its index leads to no image")?;
        Ok(file.sif.content(find(chosen)?)?)
    });
    let (manifest, mut layers) = (manifest.map_err(damaged)?, Vec::new());
    for layer in &manifest.layers {
        let kind = &layer.media_type;
        ensure!(
            kind.ends_with(".squashfs") || kind.ends_with(".ext3"),
            message!("{} is an OCI-SIF with a layer of type {kind}, which is no file system", file.path.display())
                .hint("pull the image again with `gpurun pull`")
        );
        layers.push(file.volume(find(layer).map_err(damaged)?)?);
    }
    let config = file.content(find(&manifest.config).map_err(damaged)?)?;
    let architecture = Configuration::parse(&config).map_err(damaged)?.architecture().map(str::to_owned);
    Ok(Some(OciImage { layers, architecture, config }))
}
