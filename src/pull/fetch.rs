//! The flags, variables and configuration that govern fetching, resolved.

use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::Result;

use super::credentials::{self, Credential};
use crate::cache::atomic_file::AtomicFile;
use crate::cache::images::Cache;
use crate::format::oci::Platform;
use crate::report::{self, message};
use crate::request::settings::Settings;
use crate::request::{FetchRequest, variables};

pub struct Fetch<'a> {
    pub request: &'a FetchRequest,
    pub settings: &'a Settings,
    pub platform: Platform,
    pub uses_plain_http: bool,
    pub temporary_folder: PathBuf,
    uses_cache: bool,
    cache: OnceLock<Option<Cache>>,
    given_credential: OnceLock<Option<Credential>>,
}

impl<'a> Fetch<'a> {
    pub fn new(request: &'a FetchRequest, settings: &'a Settings) -> Result<Fetch<'a>> {
        let is_on = |name| variables::switch(name).map(|switch| switch == Some(true));
        let architecture = request.arch.clone().or_else(|| variables::value("PULL_ARCH")?.into_string().ok());
        let chosen_folder = request.tmpdir.clone().or_else(|| variables::value("TMPDIR").map(PathBuf::from));
        // Schedulers leave `TMPDIR` naming a folder that is gone.
        let default_folder = || Some(std::env::temp_dir()).filter(|it| it.is_dir()).unwrap_or("/tmp".into());
        Ok(Fetch {
            request,
            settings,
            platform: Platform::new(architecture.as_deref()),
            uses_plain_http: request.no_https || is_on("NO_HTTPS")? || is_on("NOHTTPS")?,
            temporary_folder: chosen_folder.unwrap_or_else(default_folder),
            uses_cache: !(request.disable_cache || is_on("DISABLE_CACHE")?),
            cache: OnceLock::new(),
            given_credential: OnceLock::new(),
        })
    }

    /// A cache that cannot be used costs time, and does not stop the job.
    pub fn cache(&self) -> Option<&Cache> {
        let open = || Cache::open().map_err(|error| report::warning(message!("going without a cache").because(error)));
        self.cache.get_or_init(|| self.uses_cache.then(open)?.ok()).as_ref()
    }

    /// From flags, variables or the terminal, which is asked at most once.
    pub fn given_credential(&self) -> Result<Option<Credential>> {
        if self.given_credential.get().is_none() {
            let _ = self.given_credential.set(credentials::given(self.request)?);
        }
        Ok(self.given_credential.get().cloned().flatten())
    }

    pub fn scratch_file(&self) -> Result<AtomicFile> {
        AtomicFile::create(&self.temporary_folder, 0o600)
    }
}
