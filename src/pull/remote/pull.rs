//! Turns a reference into an image file. Layers download side by side, and each is converted as soon as it is there.

use std::collections::HashMap;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};

use super::download::Download;
use super::repository::Repository;
use super::retry::Failure;
use crate::cache::atomic_file::{AtomicFile, Existing};
use crate::format::digest;
use crate::format::oci::{self, Blob, Configuration, Descriptor};
use crate::format::region::Region;
use crate::pull::convert::{self, Conversion, Provenance};
use crate::pull::layers::Layer;
use crate::pull::reference::{Reference, Version};
use crate::pull::{Converted, Fetch, IMAGE_MODE, archive};
use crate::report::Message;

const PARALLEL_DOWNLOADS: usize = 4;

/// `version` may be a digest that the reference's tag once named.
pub fn pull(
    reference: &Reference,
    version: &Version,
    fetch: &Fetch,
    folder: &Path,
    conversion: Conversion,
) -> Result<Converted> {
    let repository = Repository::new(reference, fetch)?;
    pull_from(&repository, reference, version, fetch, folder, conversion).map_err(|error| {
        if !repository.has_wrong_header() || Failure::is_outage(&error) {
            return error;
        }
        let hint =
            "perhaps the manifest is damaged: it came with another digest, so the server may hold a damaged copy";
        Message::from(error).hint(hint).into()
    })
}

fn pull_from(
    repository: &Repository,
    reference: &Reference,
    version: &Version,
    fetch: &Fetch,
    folder: &Path,
    conversion: Conversion,
) -> Result<Converted> {
    let (document, version) = repository.manifest(version)?;
    let read = |entry: &Descriptor| Ok(repository.manifest(&Version::Digest(entry.blob()?.digest))?.0);
    let manifest = oci::find_manifest(document, |entries| read(oci::choose(entries, &fetch.request.platform)?))?;
    let (file, version) = (AtomicFile::create(folder, IMAGE_MODE)?, version.to_string());
    if let Some(blob) = oci::image_file(&manifest).map(Descriptor::blob).transpose()? {
        let download = Download { name: "download", expected: Some(&blob), target: &file, is_cancelled: &|| false };
        repository.download(&blob, &download)?;
        return Converted::from_download(file, version, fetch, folder, conversion);
    }
    oci::require_tar_layers(&manifest)?;
    let blobs = manifest.layers.iter().map(Descriptor::blob).collect::<Result<Vec<_>>>()?;
    let configuration = Configuration::parse(&repository.configuration(&manifest.config.blob()?)?)?;
    fetch.request.platform.check(&configuration)?;
    let provenance = Provenance { bootstrap: "docker", from: reference.to_string() };
    let downloads = Downloads::new(&blobs, repository, fetch);
    let described = blobs.iter().zip(&manifest.layers).zip(configuration.content_digests(blobs.len())?);
    let layers = described.map(|((blob, descriptor), content_digest)| Layer {
        name: layer_name(blob),
        size: blob.size.unwrap_or_default(),
        content_digest: content_digest.filter(|_| !oci::may_be_chunked(descriptor)),
        open: Box::new(|| downloads.wait_for(blob)),
    });
    std::thread::scope(|scope| {
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, || downloads.work());
        let started: Vec<_> = (0..PARALLEL_DOWNLOADS).map(start).collect();
        started.into_iter().reduce(Result::or).transpose().context("cannot start a thread to download with")?;
        let outcome =
            convert::from_layers(fetch, &layers.collect::<Vec<_>>(), &configuration, provenance, &file, conversion);
        let _ = downloads.failure.set("the conversion has ended".into());
        outcome
    })?;
    Ok(Converted { file, version })
}

fn layer_name(blob: &Blob) -> String {
    format!("layer {}", digest::short(&blob.digest))
}

struct Downloads<'a> {
    repository: &'a Repository<'a>,
    fetch: &'a Fetch<'a>,
    /// Each blob once, the top layer first, as the conversion wants them.
    queue: Vec<&'a Blob>,
    next: AtomicUsize,
    /// By digest. `None` after a failure.
    results: HashMap<&'a str, OnceLock<Option<Region>>>,
    /// The first one. It stops the other downloads.
    failure: OnceLock<Message>,
}

impl<'a> Downloads<'a> {
    fn new(blobs: &'a [Blob], repository: &'a Repository, fetch: &'a Fetch) -> Downloads<'a> {
        let mut results = HashMap::new();
        let is_new = |blob: &&'a Blob| results.insert(blob.digest.digest(), OnceLock::new()).is_none();
        let queue = blobs.iter().rev().filter(is_new).collect();
        Downloads { repository, fetch, queue, next: AtomicUsize::new(0), results, failure: OnceLock::new() }
    }

    fn work(&self) {
        while let Some(blob) = self.queue.get(self.next.fetch_add(1, Ordering::Relaxed)) {
            let region = self.obtain(blob).map_err(|error| self.failure.set(error.into()));
            let _ = self.results[blob.digest.digest()].set(region.ok());
        }
    }

    fn wait_for(&self, blob: &Blob) -> Result<Region> {
        let region = self.results[blob.digest.digest()].wait().clone();
        region.ok_or_else(|| self.failure.wait().clone().into())
    }

    fn obtain(&self, blob: &Blob) -> Result<Region> {
        let cached = self.fetch.cache().and_then(|cache| cache.blob(&blob.digest));
        if let Some(path) = &cached
            && let Ok(region) = archive::open_regular(path)
        {
            if digest::verify_region(&region, &blob.digest).is_ok() {
                return Ok(region);
            }
            let _ = std::fs::remove_file(path);
        }
        let in_cache = cached.as_deref().and_then(|path| Some((AtomicFile::create(path.parent()?, 0o600).ok()?, path)));
        let (target, path) = match in_cache {
            Some((target, path)) => (target, Some(path)),
            None => (self.fetch.scratch_file()?, None),
        };
        let is_cancelled = &|| self.failure.get().is_some();
        self.repository.download(
            blob,
            &Download { name: &layer_name(blob), expected: Some(blob), target: &target, is_cancelled },
        )?;
        let region = target.region()?;
        path.map_or(Ok(()), |path| target.publish(path, Existing::Keep))?;
        Ok(region)
    }
}
