//! SingularityCE's OCI-SIF: an OCI layout whose blobs are a SIF's objects, and whose layers are file systems.

use anyhow::{Result, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::content::SifFile;
use super::{Volume, architecture, diagnose};
use crate::format::sif::{Descriptor, kind};
use crate::report::message;

const MAX_INDEX_NESTING: usize = 4;

/// An index or a manifest. Only what leads to the layers is read.
#[derive(Deserialize)]
struct Document {
    manifests: Option<Vec<Reference>>,
    config: Option<Reference>,
    layers: Option<Vec<Reference>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reference {
    #[serde(default)]
    media_type: String,
    digest: String,
    platform: Option<Platform>,
}

/// Also the part of a configuration that matters here.
#[derive(Deserialize)]
struct Platform {
    architecture: Option<String>,
}

pub struct OciImage {
    /// Lowest first.
    pub layers: Vec<Volume>,
    pub config: Vec<u8>,
    pub architecture: Option<String>,
}

/// `None` if the file is no OCI-SIF.
pub fn open(file: &SifFile) -> Result<Option<OciImage>> {
    let Some(index) = file.sif.find(kind::OCI_INDEX, None) else { return Ok(None) };
    let mut document: Document = parse(file, &file.content(index)?)?;
    for _ in 0..MAX_INDEX_NESTING {
        let Some(manifests) = &document.manifests else { break };
        // Signatures come after the image, and have no platform.
        let is_native = |reference: &&Reference| {
            reference.platform.as_ref().is_some_and(|it| it.architecture.as_deref() == Some(architecture::native()))
        };
        let Some(chosen) = manifests.iter().find(is_native).or(manifests.first()) else { break };
        document = parse(file, &file.content(blob(file, chosen)?)?)?;
    }
    let (Some(config), Some(references)) = (document.config, document.layers) else {
        return Err(diagnose::damaged(&file.path, "it is an OCI-SIF whose index leads to no image"));
    };
    let mut layers = Vec::new();
    for reference in &references {
        if !reference.media_type.ends_with(".squashfs") && !reference.media_type.ends_with(".ext3") {
            bail!(
                message!(
                    "{} is an OCI-SIF with a layer of type {}, which is no file system",
                    file.path.display(),
                    reference.media_type
                )
                .hint("pull the image again with `gpurun pull`")
            );
        }
        layers.push(file.volume(blob(file, reference)?)?);
    }
    let config = file.content(blob(file, &config)?)?;
    let architecture = parse::<Platform>(file, &config)?.architecture;
    Ok(Some(OciImage { layers, config, architecture }))
}

fn blob<'a>(file: &'a SifFile, reference: &Reference) -> Result<&'a Descriptor> {
    let is_wanted = |object: &&Descriptor| object.kind == kind::OCI_BLOB && object.extra == reference.digest.as_bytes();
    let missing = || diagnose::damaged(&file.path, format!("it is an OCI-SIF without its blob {}", reference.digest));
    file.sif.objects.iter().find(is_wanted).ok_or_else(missing)
}

fn parse<T: DeserializeOwned>(file: &SifFile, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json)
        .map_err(|error| diagnose::damaged(&file.path, format!("it is an OCI-SIF with damaged JSON: {error}")))
}
