//! What one fetch needs: the request, and the things that it opens or asks for at most once.

use std::sync::OnceLock;

use anyhow::Result;

use super::credentials::{self, Credential};
use crate::cache::atomic_file::AtomicFile;
use crate::cache::images::Cache;
use crate::report::{self, message};
use crate::request::FetchRequest;
use crate::request::settings::Settings;

pub struct Fetch<'a> {
    pub request: &'a FetchRequest,
    pub settings: &'a Settings,
    /// It takes the layers, and no image file is made of them.
    pub excerpting: Option<super::excerpt::Excerpting>,
    cache: OnceLock<Option<Cache>>,
    given_credential: OnceLock<Option<Credential>>,
}

impl<'a> Fetch<'a> {
    pub fn new(request: &'a FetchRequest, settings: &'a Settings) -> Fetch<'a> {
        Fetch { request, settings, excerpting: None, cache: OnceLock::new(), given_credential: OnceLock::new() }
    }

    /// A cache that cannot be used costs time, and does not stop the job.
    pub fn cache(&self) -> Option<&Cache> {
        let open = || Cache::open().map_err(|error| report::warning(message!("going without a cache").because(error)));
        self.cache.get_or_init(|| if self.request.disable_cache { None } else { open().ok() }).as_ref()
    }

    /// From flags, variables or the terminal, which is asked at most once.
    pub fn given_credential(&self) -> Result<Option<Credential>> {
        if self.given_credential.get().is_none() {
            let _ = self.given_credential.set(credentials::given(self.request)?);
        }
        Ok(self.given_credential.get().cloned().flatten())
    }

    pub fn scratch_file(&self) -> Result<AtomicFile> {
        AtomicFile::create(&self.request.temporary_folder(), 0o600)
    }
}
