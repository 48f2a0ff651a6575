//! From an index to one platform's manifest, and on to its configuration. Every source of images shares it.

use std::fmt::{self, Display};

use anyhow::{Context, Result, anyhow, bail, ensure};
use oci_spec::image::{Arch, Config, Descriptor, Digest, ImageIndex, ImageManifest};
use serde::Deserialize;

use super::digest;
use crate::report::{self, message};

/// The largest index, manifest or configuration. Registries refuse manifests over 4 MiB.
pub const MAX_DOCUMENT_SIZE: u64 = 16 << 20;
/// Docker's own limit is 127.
pub const MAX_LAYERS: usize = 512;
const MAX_NESTING: usize = 8;

/// Other names that people and Docker Hub use.
const ARCHITECTURE_ALIASES: [(&str, &str); 11] = [
    ("x86_64", "amd64"),
    ("x86-64", "amd64"),
    ("aarch64", "arm64"),
    ("arm64v8", "arm64/v8"),
    ("arm32v5", "arm/v5"),
    ("arm32v6", "arm/v6"),
    ("arm32v7", "arm/v7"),
    ("i386", "386"),
    ("i686", "386"),
    ("ppc64el", "ppc64le"),
    ("loongarch64", "loong64"),
];

fn usual_name(name: &str) -> &str {
    ARCHITECTURE_ALIASES.iter().find(|alias| alias.0 == name).map_or(name, |alias| alias.1)
}

/// This program's own architecture.
pub fn native() -> &'static str {
    match std::env::consts::ARCH {
        "powerpc64" => "ppc64le",
        name => usual_name(name),
    }
}

/// The platform to take from an image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Platform {
    architecture: String,
    variant: Option<String>,
    pub is_chosen: bool,
}

impl Default for Platform {
    fn default() -> Platform {
        Platform::new(None)
    }
}

impl Platform {
    /// From `--arch`: `arm64`, `aarch64`, `arm/v7` or `linux/arm64`. Without it, this node's.
    pub fn new(chosen: Option<&str>) -> Platform {
        let text = chosen.unwrap_or(native()).trim().to_lowercase();
        let mut parts = text.strip_prefix("linux/").unwrap_or(&text).splitn(2, '/');
        let name = usual_name(parts.next().unwrap_or_default());
        let (name, implied_variant) =
            name.split_once('/').map_or((name, None), |(name, variant)| (name, Some(variant)));
        let variant = parts.next().or(implied_variant).map(|variant| format!("v{}", variant.trim_start_matches('v')));
        Platform { architecture: name.to_owned(), variant, is_chosen: chosen.is_some() }
    }

    /// Whether an index could have it: OCI takes its architectures from Go.
    pub fn is_known(&self) -> bool {
        let is_variant = |text: &String| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'.');
        !matches!(Arch::from(self.architecture.as_str()), Arch::Other(_)) && self.variant.iter().all(is_variant)
    }

    /// How well an index's entry fits, lower being better.
    fn distance(&self, entry: &Descriptor) -> Option<u8> {
        let Some(offered) = entry.platform() else { return Some(2) };
        let baseline = match self.architecture.as_str() {
            "arm64" => "v8",
            "arm" => "v7",
            _ => "v1",
        };
        let variant = offered.variant().as_deref().filter(|variant| !variant.is_empty()).unwrap_or(baseline);
        match &self.variant {
            _ if offered.os().to_string() != "linux" || offered.architecture().to_string() != self.architecture => None,
            Some(wanted) => (wanted == variant).then_some(0),
            None => Some((variant != baseline).into()),
        }
    }

    /// An image for one platform has no index to choose from, so its configuration decides.
    pub fn check(&self, configuration: &Configuration) -> Result<()> {
        if let Some(system) = configuration.system.as_ref().filter(|system| !["", "linux"].contains(&system.as_str())) {
            bail!("it is an image for {system}, not for Linux");
        }
        let Some(actual) = configuration.architecture().filter(|&actual| actual != self.architecture) else {
            return Ok(());
        };
        ensure!(
            !self.is_chosen,
            message!("it is for {actual} alone, not for {self}").hint(format!("look for a tag that has {self}"))
        );
        report::warning(format_args!("the image is for {actual} alone, and this node is {self}"));
        Ok(())
    }
}

impl Display for Platform {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.architecture)?;
        self.variant.iter().try_for_each(|variant| write!(formatter, "/{variant}"))
    }
}

/// Follows indexes down to a manifest. `next` chooses one of an index's entries, and gives its bytes.
pub fn find_manifest(mut document: Vec<u8>, next: impl Fn(&[Descriptor]) -> Result<Vec<u8>>) -> Result<ImageManifest> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Outline {
        schema_version: u32,
        manifests: Option<serde::de::IgnoredAny>,
    }
    for _ in 0..MAX_NESTING {
        let outline: Outline = parse(&document, "manifest")?;
        ensure!(
            outline.schema_version == 2,
            message!("its manifest has Docker's retired schema {}", outline.schema_version)
                .hint("convert it with `skopeo copy --format v2s2`")
        );
        if outline.manifests.is_none() {
            let manifest: ImageManifest = parse(&document, "manifest")?;
            ensure!(manifest.layers().len() <= MAX_LAYERS, "it has more than {MAX_LAYERS} layers");
            return Ok(manifest);
        }
        document = next(parse::<ImageIndex>(&document, "index")?.manifests())?;
    }
    bail!("its indexes are nested more than {MAX_NESTING} deep")
}

pub fn choose<'a>(entries: &'a [Descriptor], platform: &Platform) -> Result<&'a Descriptor> {
    let images: Vec<_> = entries.iter().filter(|entry| !is_attestation(entry)).collect();
    let fitting = images.iter().filter_map(|&entry| Some((platform.distance(entry)?, entry)));
    fitting.min_by_key(|&(distance, _)| distance).map(|(_, entry)| entry).ok_or_else(|| {
        let offered = images.iter().filter_map(|entry| entry.platform().as_ref()).take(20).map(|offered| {
            let variant = offered.variant().as_ref().map(|variant| format!("/{variant}")).unwrap_or_default();
            format!("{}/{}{variant}", offered.os(), offered.architecture())
        });
        match offered.collect::<Vec<_>>().join(", ") {
            offered if offered.is_empty() => anyhow!("its index lists no image"),
            offered => message!("it has no image for linux/{platform}")
                .hint(format!("it has {offered}; --arch chooses one"))
                .into(),
        }
    })
}

pub fn is_attestation(entry: &Descriptor) -> bool {
    annotation(entry, "vnd.docker.reference.type").is_some()
        || entry.platform().as_ref().is_some_and(|platform| platform.os().to_string() == "unknown")
}

pub fn annotation<'a>(entry: &'a Descriptor, name: &str) -> Option<&'a str> {
    entry.annotations().as_ref()?.get(name).map(String::as_str)
}

/// The one layer of an artifact that is an image file, as `apptainer push` and `oras push` make.
pub fn image_file(manifest: &ImageManifest) -> Option<&Descriptor> {
    let is_container = is_container_config(manifest.config());
    let is_sif = |layer: &&Descriptor| layer.media_type().to_string().contains(".sif");
    let only_layer = manifest.layers().first().filter(|_| manifest.layers().len() == 1 && !is_container);
    manifest.layers().iter().find(is_sif).or(only_layer)
}

/// Refuses a manifest whose layers are not plain or compressed tar archives.
pub fn require_tar_layers(manifest: &ImageManifest) -> Result<()> {
    for media_type in manifest.layers().iter().map(|layer| layer.media_type().to_string()) {
        ensure!(
            !media_type.ends_with("+encrypted"),
            message!("it is encrypted")
                .hint("decrypt it with `skopeo copy --decryption-key KEY SOURCE oci:DIR`, and use oci:DIR")
        );
        ensure!(
            !media_type.ends_with("squashfs") && !media_type.ends_with("ext3"),
            message!("its layers are file systems, as in an OCI-SIF")
                .hint("fetch it with SingularityCE's `singularity pull --oci`; gpurun runs the file that this writes")
        );
        ensure!(media_type.contains("tar"), "it is not a container image: a layer has the type {media_type}");
    }
    ensure!(is_container_config(manifest.config()), "it is {}, not a container image", manifest.config().media_type());
    Ok(())
}

fn is_container_config(config: &Descriptor) -> bool {
    let media_type = config.media_type().to_string();
    media_type.contains("image.config")
        || media_type.contains("container.image")
        || media_type.ends_with("octet-stream")
}

pub struct Configuration {
    architecture: Option<String>,
    system: Option<String>,
    pub runtime: Config,
    /// The same, with the fields that only Docker knows.
    pub runtime_json: Vec<u8>,
    diff_ids: Vec<String>,
}

impl Configuration {
    /// Tools leave out fields that the specification requires, so only those that are used are read.
    pub fn parse(bytes: &[u8]) -> Result<Configuration> {
        #[derive(Deserialize)]
        struct Outline {
            architecture: Option<String>,
            os: Option<String>,
            config: Option<serde_json::Map<String, serde_json::Value>>,
            rootfs: Option<Layers>,
        }
        #[derive(Deserialize)]
        struct Layers {
            diff_ids: Option<Vec<String>>,
        }
        let outline: Outline = parse(bytes, "configuration")?;
        let runtime_json = serde_json::to_vec(&outline.config.unwrap_or_default())?;
        Ok(Configuration {
            architecture: outline.architecture.filter(|name| !name.is_empty()),
            system: outline.os,
            runtime: parse(&runtime_json, "configuration")?,
            runtime_json,
            diff_ids: outline.rootfs.and_then(|layers| layers.diff_ids).unwrap_or_default(),
        })
    }

    pub fn architecture(&self) -> Option<&str> {
        self.architecture.as_deref().map(usual_name)
    }

    /// The digest of each layer's tar stream, where the configuration lists them.
    pub fn content_digests(&self, layers: usize) -> Result<Vec<Option<Digest>>> {
        match self.diff_ids.len() {
            0 => Ok(vec![None; layers]),
            listed if listed == layers => self.diff_ids.iter().map(|text| digest::parse(text).map(Some)).collect(),
            listed => bail!("it has {layers} layers, but its configuration lists {listed}"),
        }
    }
}

pub fn parse<'a, T: Deserialize<'a>>(bytes: &'a [u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).with_context(|| format!("its {what} is not valid"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_name_of_an_architecture_is_known() {
        let names = ARCHITECTURE_ALIASES.into_iter().flat_map(<[&str; 2]>::from);
        for name in names.chain(["s390x", "riscv64", "linux/amd64/v3", "arm64/v8.2"]) {
            assert!(Platform::new(Some(name)).is_known(), "{name}");
        }
    }

    #[test]
    fn an_index_gives_the_plainest_variant_of_the_architecture_and_never_an_attestation() {
        let offered = [
            "unknown/unknown",
            "windows/amd64",
            "linux/amd64/v3",
            "linux/amd64",
            "linux/arm/v6",
            "linux/arm/v7",
            "linux/arm64/v8",
            "linux/ppc64le",
        ];
        let entries = (0..).zip(offered).map(|(number, text)| {
            let parts: Vec<_> = text.split('/').collect();
            let platform = json!({"os": parts[0], "architecture": parts[1], "variant": parts.get(2)});
            json!({"mediaType": "m", "digest": format!("sha256:{number:064}"), "size": number, "platform": platform})
        });
        let entries: Vec<Descriptor> = serde_json::from_value(entries.collect()).unwrap();
        let chosen = |name| choose(&entries, &Platform::new(Some(name))).map(|entry| offered[entry.size() as usize]);
        for (name, expected) in [
            ("amd64", "linux/amd64"),
            ("X86_64", "linux/amd64"),
            ("linux/amd64/v3", "linux/amd64/v3"),
            ("aarch64", "linux/arm64/v8"),
            ("arm", "linux/arm/v7"),
            ("arm/6", "linux/arm/v6"),
            ("arm32v6", "linux/arm/v6"),
            ("ppc64le", "linux/ppc64le"),
        ] {
            assert_eq!(chosen(name).unwrap(), expected, "--arch {name}");
        }
        for name in ["s390x", "unknown", "arm/v5"] {
            let refusal = crate::report::Message::from(chosen(name).unwrap_err()).hints.concat();
            assert!(refusal.contains("it has windows/amd64, linux/amd64/v3,"), "{refusal}");
        }
    }
}
