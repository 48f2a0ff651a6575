//! Turns a reference into an image file. Layers download side by side, and each is converted as it arrives.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};

use super::arrival::Arrival;
use super::download::Download;
use super::repository::Repository;
use super::retry::Failure;
use crate::cache::atomic_file::{AtomicFile, Existing};
use crate::format::digest;
use crate::format::oci::{self, Blob, Configuration, Descriptor};
use crate::pull::convert::{self, Conversion, Provenance};
use crate::pull::layers::{Layer, Stored};
use crate::pull::reference::{Reference, Version};
use crate::pull::sharing::Known;
use crate::pull::{Converted, Fetch, IMAGE_MODE, Origin, archive};
use crate::report::{self, Message};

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
        let download = Download { name: "download", expected: Some(&blob), target: &file, may_go_on: &|_| true };
        repository.download(&blob, &download)?;
        return Converted::from_download(file, version, fetch, folder, conversion);
    }
    oci::require_tar_layers(&manifest)?;
    let blobs = manifest.layers.iter().map(Descriptor::blob).collect::<Result<Vec<_>>>()?;
    let configuration = Configuration::parse(&repository.configuration(&manifest.config.blob()?)?)?;
    fetch.request.platform.check(&configuration)?;
    let origin = Origin { name: Some(reference.to_string()), digest: version.clone() };
    let provenance = Provenance { bootstrap: "docker".into(), from: reference.to_string(), origin };
    let downloads = Downloads::new(&blobs, repository, fetch);
    let described = blobs.iter().zip(&manifest.layers).zip(configuration.content_digests(blobs.len())?);
    let layers = described.map(|((blob, descriptor), content_digest)| Layer {
        name: layer_name(blob),
        size: blob.size.unwrap_or_default(),
        digest: Some(blob.digest.clone()),
        content_digest: content_digest.filter(|_| !oci::may_be_chunked(descriptor)),
        open: Box::new(|| downloads.open(blob)),
    });
    let layers: Vec<_> = layers.collect();
    let known = Known::find(fetch, &layers, conversion);
    downloads.plan(blobs.iter().enumerate().filter(|&(position, _)| !known.has(position)).map(|(_, blob)| blob));
    let index = std::thread::scope(|scope| {
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, || downloads.work());
        let started: Vec<_> = (0..PARALLEL_DOWNLOADS).map(start).collect();
        started.into_iter().reduce(Result::or).transpose().context("cannot start a thread to download with")?;
        let outcome = loop {
            let outcome =
                convert::from_layers(fetch, (&layers, &known), &configuration, &provenance, &file, conversion);
            match downloads.settle() {
                Ok(true) => break outcome,
                Ok(false) => report::debug("converting again, since a download has started again"),
                Err(failure) => break Err(failure.into()),
            }
        };
        let _ = downloads.failure.set("the conversion has ended".into());
        outcome
    })?;
    Ok(Converted { file, version, index })
}

fn layer_name(blob: &Blob) -> String {
    format!("layer {}", digest::short(&blob.digest))
}

struct Downloads<'a> {
    repository: &'a Repository<'a>,
    fetch: &'a Fetch<'a>,
    /// The blobs to fetch ahead, each once and the top layer first, as the conversion wants them.
    queue: OnceLock<Vec<Blob>>,
    next: AtomicUsize,
    /// By digest.
    arrivals: HashMap<&'a str, Arc<Arrival>>,
    /// The first one. It stops the other downloads.
    failure: OnceLock<Message>,
}

impl<'a> Downloads<'a> {
    fn new(blobs: &'a [Blob], repository: &'a Repository, fetch: &'a Fetch) -> Downloads<'a> {
        let arrivals = blobs.iter().map(|blob| (blob.digest.digest(), Arc::default())).collect();
        let (queue, failure) = (OnceLock::new(), OnceLock::new());
        Downloads { repository, fetch, queue, next: AtomicUsize::new(0), arrivals, failure }
    }

    /// Takes the lowest layer first. Any other blob is fetched only if it is asked for.
    fn plan<'b>(&self, blobs: impl DoubleEndedIterator<Item = &'b Blob>) {
        let mut seen = HashSet::new();
        self.queue.get_or_init(|| blobs.rev().filter(|blob| seen.insert(blob.digest.digest())).cloned().collect());
    }

    fn work(&self) {
        while let Some(blob) = self.queue.wait().get(self.next.fetch_add(1, Ordering::Relaxed)) {
            self.fetch_once(blob);
        }
    }

    fn open(&self, blob: &Blob) -> Result<Stored> {
        let arrival = &self.arrivals[blob.digest.digest()];
        if !arrival.has_ended() && !self.queue.wait().iter().any(|planned| planned.digest == blob.digest) {
            self.fetch_once(blob);
        }
        Ok(Box::new(arrival.open()?))
    }

    /// Whether all that the conversion has read has turned out to be right.
    fn settle(&self) -> Result<bool, Message> {
        self.arrivals.values().try_fold(true, |is_right, arrival| Ok(arrival.settle()? && is_right))
    }

    fn fetch_once(&self, blob: &Blob) {
        let arrival = &self.arrivals[blob.digest.digest()];
        let unnamed = self.obtain(blob, arrival).map_err(|error| self.failure.get_or_init(|| error.into()).clone());
        arrival.end(unnamed.as_ref().map(drop).map_err(Message::clone));
        // The conversion does not wait for the disk, and does not fail for a layer that the cache cannot keep.
        if let Ok(Some((file, path))) = unnamed {
            let _ = file.publish(&path, Existing::Keep);
        }
    }

    /// Gives a new download, with the name that it is to have in the cache.
    fn obtain(&self, blob: &Blob, arrival: &Arrival) -> Result<Option<(AtomicFile, PathBuf)>> {
        let cached = self.fetch.cache().and_then(|cache| cache.blob(&blob.digest));
        if let Some(path) = &cached
            && let Ok(region) = archive::open_regular(path)
        {
            arrival.advance(&region.file, region.length);
            if digest::verify_region(&region, &blob.digest).is_ok() {
                return Ok(None);
            }
            arrival.advance(&region.file, 0);
            let _ = std::fs::remove_file(path);
        }
        let in_cache = cached.as_deref().and_then(|path| Some((AtomicFile::create(path.parent()?, 0o600).ok()?, path)));
        let (target, path) = match in_cache {
            Some((target, path)) => (target, Some(path.to_owned())),
            None => (self.fetch.scratch_file()?, None),
        };
        let may_go_on = &|length| {
            arrival.advance(&target.file, length);
            self.failure.get().is_none()
        };
        self.repository
            .download(blob, &Download { name: &layer_name(blob), expected: Some(blob), target: &target, may_go_on })?;
        Ok(path.map(|path| (target, path)))
    }
}
