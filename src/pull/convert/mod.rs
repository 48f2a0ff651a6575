//! Writes a SIF from layers or from a tree, with the files and objects that Singularity expects.

mod copy;
mod docker;
mod options;
mod standard;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result};

pub use self::options::Conversion;
use self::standard::{Additions, DEFINITION, LABELS};
use super::layers::{self, Layer};
use crate::cache::atomic_file::AtomicFile;
use crate::format::oci::Configuration;
use crate::format::region::Region;
use crate::format::sif::write::{self as sif, Object, ROOT_OFFSET};
use crate::format::sif::{Architecture, kind, role};
use crate::format::squashfs::read::Squashfs;
use crate::format::squashfs::write::{AddError, Body, Catalogue, Writer, Xattrs};
use crate::image::metadata::Metadata;
use crate::image::{self, Image};
use crate::report::progress::Task;

pub const OCI_CONFIG: &str = "oci-config.json";
const MAX_DEFINITION_SIZE: u64 = 16 << 20;
/// More would wait for the one thread that reads, and crowd a login node.
const MAX_THREADS: NonZeroUsize = NonZeroUsize::new(16).unwrap();

/// Where an image came from, in a definition file's words. It never holds a local path, so that equal images are
/// equal files wherever they were made.
pub struct Provenance {
    pub bootstrap: &'static str,
    pub from: String,
}

struct Description<'a> {
    provenance: Provenance,
    architecture: &'a str,
    /// To be turned into scripts.
    configuration: Option<&'a Configuration>,
    oci_config_object: Option<Vec<u8>>,
}

pub fn from_layers(
    fetch: &super::Fetch,
    layers: &[Layer],
    configuration: &Configuration,
    provenance: Provenance,
    target: &AtomicFile,
    conversion: Conversion,
) -> Result<()> {
    if let Some(excerpting) = &fetch.excerpting {
        return excerpting.take(layers, configuration, target);
    }
    let description = Description {
        provenance,
        architecture: configuration.architecture().unwrap_or(image::architecture::native()),
        configuration: Some(configuration),
        oci_config_object: Some(configuration.runtime_json.clone()),
    };
    let task = Task::start("converting", Some(layers.iter().fold(0, |sum, layer| layer.size.saturating_add(sum))));
    write(target, conversion, description, |writer| layers::flatten(layers, writer, &task))
}

pub fn from_image(image: &Image, target: &AtomicFile, conversion: Conversion) -> Result<()> {
    let configuration = image.oci_config.as_deref().map(Configuration::parse).transpose();
    let configuration = configuration.with_context(|| format!("cannot read {}", image.path.display()))?;
    let inherited =
        image.file.as_ref().and_then(|file| Some(file.content(file.sif.find(kind::JSON, Some(OCI_CONFIG))?)));
    let description = Description {
        provenance: Provenance { bootstrap: "localimage", from: String::new() },
        architecture: image.architecture().unwrap_or(image::architecture::native()),
        configuration: configuration.as_ref(),
        oci_config_object: configuration.as_ref().map(|it| it.runtime_json.clone()).or(inherited.transpose()?),
    };
    let task = Task::start("packing", None);
    write(target, conversion, description, |writer| copy::copy(&*image.tree, &image.path, writer, &task))
}

/// Drops the attributes that describe the machine that built the image.
pub fn kept_xattrs(mut xattrs: Xattrs) -> Xattrs {
    const PREFIXES: [&[u8]; 4] =
        [b"security.selinux", b"trusted.overlay.", b"user.overlay.", b"user.rootlesscontainers"];
    xattrs.retain(|(name, _)| !PREFIXES.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix)));
    xattrs
}

fn write(
    target: &AtomicFile,
    conversion: Conversion,
    description: Description,
    fill: impl FnOnce(&mut Writer) -> Result<Catalogue>,
) -> Result<()> {
    let usable = || std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    let threads = conversion.threads.unwrap_or_else(usable).min(MAX_THREADS);
    let mut writer = Writer::new(&target.file, ROOT_OFFSET, conversion.packing, threads)
        .context("cannot start the threads that compress the image")?;
    let filled = fill(&mut writer).and_then(|mut catalogue| {
        if !conversion.is_data {
            add_metadata(&mut Additions::new(&mut catalogue, &mut writer), &description)?;
        }
        Ok(catalogue)
    });
    // A full disk is not the fault of the file that was being read.
    let mut catalogue = filled.map_err(|error| match error.downcast_ref() {
        Some(AddError::Write(cause)) => target.failure(cause),
        _ => error,
    })?;
    set_permissions(&mut catalogue, conversion.fixes_permissions);
    let length = writer.finish(&catalogue).map_err(|error| target.failure(&error))?;
    let time = catalogue.newest_time().into();
    drop(catalogue);
    target.settle()?;

    let architecture = Architecture::named(description.architecture);
    let finish = |role, objects: &[Object]| {
        sif::finish(&target.file, length, role, architecture, time, objects).map_err(|error| target.failure(&error))
    };
    if conversion.is_data {
        return finish(role::DATA, &[]);
    }
    let tree = Squashfs::open(Region { file: target.file.clone(), start: ROOT_OFFSET, length })?;
    let metadata = Metadata::of_tree(&tree).context("cannot read the files in /.singularity.d")?;
    let definition = image::read_file(&tree, Path::new(DEFINITION), MAX_DEFINITION_SIZE).context(DEFINITION)?;
    let mut objects = vec![
        Object { kind: kind::DEFINITION, name: "", content: definition.unwrap_or_default() },
        Object { kind: kind::JSON, name: "inspect-metadata.json", content: metadata.to_json()? },
    ];
    objects.extend(description.oci_config_object.map(|content| Object { kind: kind::JSON, name: OCI_CONFIG, content }));
    finish(role::ROOT, &objects)
}

fn add_metadata(additions: &mut Additions, description: &Description) -> Result<()> {
    let Provenance { bootstrap, from } = &description.provenance;
    let date = jiff::Timestamp::from_second(additions.time())?.strftime("%A_%-d_%B_%Y_%H:%M:%S_UTC").to_string();
    let own_labels = [
        ("build-arch", description.architecture),
        ("build-date", &date),
        ("schema-version", "1.0"),
        ("usage.singularity.deffile.bootstrap", bootstrap),
        ("usage.singularity.deffile.from", from),
    ];
    let own_labels = own_labels.into_iter().filter(|(_, value)| !value.is_empty());
    let mut labels: BTreeMap<String, &str> =
        own_labels.map(|(name, value)| (format!("org.label-schema.{name}"), value)).collect();
    let mut has_new_labels = false;
    if let Some(configuration) = description.configuration {
        docker::add_scripts(additions, &configuration.runtime)?;
        for (name, value) in configuration.runtime.labels().iter().flatten() {
            labels.insert(name.clone(), value);
            has_new_labels = true;
        }
    }
    if has_new_labels || !additions.has(LABELS) {
        additions.put(LABELS, 0o644, &serde_json::to_vec_pretty(&labels)?)?;
    }
    let from_line = if from.is_empty() { String::new() } else { format!("from: {from}\n") };
    additions.put_if_missing(DEFINITION, 0o644, format!("bootstrap: {bootstrap}\n{from_line}").as_bytes())?;
    additions.complete()
}

fn set_permissions(catalogue: &mut Catalogue, for_owner_everywhere: bool) {
    // Trees are often made in a private temporary folder, and nobody could enter an image with such a root.
    catalogue.node_mut(Catalogue::ROOT).permissions |= 0o755;
    if for_owner_everywhere {
        for node in catalogue.nodes_mut() {
            node.permissions |= if matches!(node.body, Body::Directory(_)) { 0o700 } else { 0o600 };
        }
    }
}
