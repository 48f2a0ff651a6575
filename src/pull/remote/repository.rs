//! Manifests and blobs of one repository, from its mirrors or else its registry. Nothing is returned unverified.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, anyhow, ensure};
use oci_spec::image::{Descriptor, Digest};
use ureq::http::Method;

use super::download::Download;
use super::endpoint::Endpoint;
use super::http::Request;
use super::retry::{Failure, Patience};
use crate::format::digest;
use crate::format::oci::MAX_DOCUMENT_SIZE;
use crate::pull::reference::{Reference, Version, registry_name};
use crate::pull::{Fetch, credentials};
use crate::report::progress;
use crate::report::{self, Message};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
const DIGEST_HEADER: &str = "docker-content-digest";

pub struct Repository<'a> {
    endpoints: Vec<Endpoint<'a>>,
    /// The endpoints before this one have failed.
    first_working: AtomicUsize,
}

impl<'a> Repository<'a> {
    pub fn new(reference: &Reference, fetch: &'a Fetch) -> Result<Repository<'a>> {
        let (Reference { registry, repository, .. }, settings) = (reference, &fetch.settings.registry);
        let mirrors =
            settings.mirrors.iter().filter(|(name, _)| registry_name(name).is_ok_and(|name| name == *registry));
        let mirrors = mirrors.flat_map(|(_, addresses)| addresses.as_slice());
        let mut endpoints = mirrors.map(|it| Endpoint::mirror(fetch, it, repository)).collect::<Result<Vec<_>>>()?;
        if endpoints.is_empty() || !settings.mirrors_only {
            endpoints.push(Endpoint::new(fetch, registry, repository, fetch.given_credential()?));
        }
        Ok(Repository { endpoints, first_working: AtomicUsize::new(0) })
    }

    /// What a tag names now. Docker Hub does not count a HEAD request against a user's quota.
    pub fn current_digest(&self, tag: &Version, patience: Patience) -> Result<Digest> {
        self.on_any(|endpoint| {
            let request = || Ok(Request { method: Method::HEAD, ..manifest_request(endpoint, tag, patience)? });
            let response = patience.retry(|_| request().and_then(|request| endpoint.send(request)))?;
            match response.header(DIGEST_HEADER).filter(|_| response.status().is_success()) {
                Some(announced) => digest::parse(announced),
                None => Ok(manifest_from(endpoint, tag, patience)?.1),
            }
        })
    }

    /// An index or a manifest, with its digest.
    pub fn manifest(&self, version: &Version) -> Result<(Vec<u8>, Digest)> {
        self.on_any(|endpoint| manifest_from(endpoint, version, Patience::FULL))
    }

    pub fn configuration(&self, blob: &Descriptor) -> Result<Vec<u8>> {
        ensure!(blob.size() <= MAX_DOCUMENT_SIZE, "its configuration is larger than 16 MiB");
        self.on_any(|endpoint| {
            Patience::FULL.retry(|_| {
                let bytes = endpoint.fetch(blob_request(endpoint, blob)?)?.into_bytes(MAX_DOCUMENT_SIZE)?;
                digest::verify(&bytes, blob.digest()).map_err(|cause| Failure::corrupt("the configuration", cause))?;
                Ok(bytes)
            })
        })
    }

    pub fn download(&self, blob: &Descriptor, download: &Download) -> Result<()> {
        self.on_any(|endpoint| {
            download.run(|headers| endpoint.fetch(Request { headers, ..blob_request(endpoint, blob)? }))
        })
    }

    fn on_any<T>(&self, attempt: impl Fn(&Endpoint) -> Result<T>) -> Result<T> {
        let mut failure = anyhow!("no server is left to ask");
        for (index, endpoint) in self.endpoints.iter().enumerate().skip(self.first_working.load(Ordering::Relaxed)) {
            failure = match attempt(endpoint) {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            if let Some(next) = self.endpoints.get(index + 1)
                && self.first_working.fetch_max(index + 1, Ordering::Relaxed) <= index
            {
                let cause = Message::from(&failure);
                progress::suspend(|| report::note(format_args!("a mirror failed ({cause}); trying {}", next.name)));
            }
        }
        Err(failure)
    }
}

fn manifest_request(endpoint: &Endpoint, version: &Version, patience: Patience) -> Result<Request> {
    let headers = vec![("accept", MANIFEST_TYPES.into())];
    Ok(Request { headers, ..endpoint.request(&format!("manifests/{version}"), patience)? })
}

fn blob_request(endpoint: &Endpoint, blob: &Descriptor) -> Result<Request> {
    Ok(Request { is_verifiable: true, ..endpoint.request(&format!("blobs/{}", blob.digest()), Patience::FULL)? })
}

fn manifest_from(endpoint: &Endpoint, version: &Version, patience: Patience) -> Result<(Vec<u8>, Digest)> {
    patience.retry(|_| {
        let response = endpoint.fetch(manifest_request(endpoint, version, patience)?)?;
        // The digest of a signed manifest of schema 1 leaves out the signature. It is refused later, by name.
        let is_signed = response.header("content-type").is_some_and(|it| it.contains("prettyjws"));
        let expected = match version {
            Version::Digest(digest) => Some(digest.clone()),
            Version::Tag(_) => response.header(DIGEST_HEADER).filter(|_| !is_signed).map(digest::parse).transpose()?,
        };
        let bytes = response.into_bytes(MAX_DOCUMENT_SIZE)?;
        let digest = expected.map_or_else(|| digest::parse(&format!("sha256:{}", digest::sha256(&bytes))), Ok)?;
        digest::verify(&bytes, &digest).map_err(|cause| Failure::corrupt("the manifest", cause))?;
        Ok((bytes, digest))
    })
}

/// Proves that a registry accepts these credentials.
pub fn check_login(registry: &str, credential: credentials::Credential, fetch: &Fetch) -> Result<()> {
    let endpoint = Endpoint::new(fetch, registry, "", Some(credential));
    Patience::FULL.retry(|_| endpoint.fetch(endpoint.request("", Patience::FULL)?)).map(drop)
}
