//! One source in the cache, and when its server is asked again.
//!
//! A launch trusts the latest answer for a minute, so that a job's ranks ask once between them. After that one of them
//! asks, briefly; if no answer comes, the cached image runs. `pull` and `build` always ask.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use serde::{Deserialize, Serialize};

use crate::cache::atomic_file::{self, Existing};
use crate::cache::images::file_name;
use crate::cache::lock::Lock;
use crate::pull::remote::retry::{Failure, Patience};
use crate::pull::{Conversion, Fetch, Source};
use crate::report::{self, Message};
use crate::request::settings::folders;

pub const RECORD: &str = "record.json";
const FAILURE: &str = "failure";
const LAUNCH_PATIENCE: Duration = Duration::from_secs(3);
const PULL_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Launch,
    Pull,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    /// For people.
    pub source: String,
    /// Apptainer's name for this type of entry.
    pub kind: String,
    version: String,
    size: u64,
}

impl Record {
    pub fn read(folder: &Path) -> Option<Record> {
        serde_json::from_slice(&std::fs::read(folder.join(RECORD)).ok()?).ok()
    }

    pub fn image(&self, folder: &Path) -> PathBuf {
        folder.join(file_name(&self.version) + ".sif")
    }

    /// Purges of scratch space, and users, remove and cut files.
    fn has_image(&self, folder: &Path) -> bool {
        self.image(folder).metadata().is_ok_and(|metadata| metadata.len() == self.size)
    }
}

pub struct Entry<'a> {
    pub folder: PathBuf,
    pub source: &'a Source,
    pub fetch: &'a Fetch<'a>,
}

impl Entry<'_> {
    /// The image, if a launch may use it without asking anybody.
    pub fn trusted_image(&self) -> Option<PathBuf> {
        let record = self.usable_record()?;
        let is_trusted = self.source.fixed_version().is_some() || self.was_checked_lately();
        is_trusted.then(|| record.image(&self.folder))
    }

    /// Brings the entry up to date. `None` if the cache cannot be written and has no image to offer.
    pub fn obtain(&self, purpose: Purpose) -> Result<Option<PathBuf>> {
        let writable = folders::make_private(&self.folder).and_then(|()| {
            let access = nix::unistd::access(&self.folder, nix::unistd::AccessFlags::W_OK);
            access.map_err(|errno| atomic_file::unwritable(&self.folder, &errno.into()))
        });
        // Those who waited take the outcome of the attempt that they waited for, and do not each repeat it.
        let before = (self.time_of(RECORD), self.time_of(FAILURE));
        let is_answered = || self.time_of(RECORD) != before.0 && self.usable_record().is_some();
        let is_settled = || purpose == Purpose::Launch && (is_answered() || self.trusted_image().is_some());
        let _lock = Lock::acquire(&self.folder.join("lock"), self.source, is_settled);
        let record = self.usable_record();
        let cached = record.as_ref().map(|record| record.image(&self.folder));
        if let Some(record) = &record
            && (is_settled() || self.will_do(record, purpose)?)
        {
            return Ok(cached);
        }
        if let Err(error) = writable {
            report::warning(format_args!("going without a cache: {}", Message::from(&error)));
            return Ok(None);
        }
        if cached.is_none()
            && self.time_of(FAILURE) != before.1
            && let Ok(failure) =
                serde_json::from_slice::<Message>(&std::fs::read(self.folder.join(FAILURE)).unwrap_or_default())
        {
            bail!(failure);
        }
        match self.fill().inspect_err(|error| self.note_failure(error)) {
            Err(error) if cached.is_some() && purpose == Purpose::Launch => {
                report::warning(format_args!("running the cached image, not the newer one: {}", Message::from(&error)));
                self.note_check();
                Ok(cached)
            }
            outcome => outcome.map(Some),
        }
    }

    fn usable_record(&self) -> Option<Record> {
        let has_version = |record: &Record| self.source.fixed_version().is_none_or(|fixed| fixed == record.version);
        Record::read(&self.folder).filter(|record| has_version(record) && record.has_image(&self.folder))
    }

    /// Whether the cached image is the current one, or has to stand in for it.
    fn will_do(&self, record: &Record, purpose: Purpose) -> Result<bool> {
        if self.source.fixed_version().is_some() {
            return Ok(true);
        }
        // Typing a password must not use up the time.
        if matches!(self.source, Source::Registry { .. }) {
            self.fetch.given_credential()?;
        }
        let is_pull = purpose == Purpose::Pull;
        let patience = if is_pull { Patience::within(PULL_PATIENCE) } else { Patience::one_attempt(LAUNCH_PATIENCE) };
        match self.source.is_current(&record.version, self.fetch, patience, is_pull) {
            Ok(true) => {}
            Ok(false) => return Ok(false),
            // A refusal is an answer, and whoever pulls wants to hear it.
            Err(error) if is_pull && !Failure::is_outage(&error) => {
                return Err(error).with_context(|| self.source.to_string());
            }
            Err(error) => {
                let say = if is_pull { report::warning } else { report::note };
                say(format!("using the cached copy of {}: {}", self.source, Message::from(&error)));
            }
        }
        self.note_check();
        Ok(true)
    }

    fn fill(&self) -> Result<PathBuf> {
        let verb = if self.source.is_remote() { "fetching" } else { "converting" };
        report::note(format_args!("{verb} {}", self.source));
        let converted = self.source.make(self.fetch, &self.folder, Conversion::default())?;
        let kind = match self.source {
            Source::Registry { scheme: "oras", .. } => "oras",
            Source::Web(_) => "net",
            _ => "oci",
        };
        let source = if self.fetch.platform.is_chosen {
            format!("{} ({})", self.source, self.fetch.platform)
        } else {
            self.source.to_string()
        };
        let record =
            Record { source, kind: kind.into(), version: converted.version, size: converted.file.region()?.length };
        let existing = if record.image(&self.folder).exists() && !record.has_image(&self.folder) {
            Existing::Replace
        } else {
            Existing::Keep
        };
        // `cache clean` may have run in the meantime.
        folders::make_private(&self.folder)?;
        converted.file.publish(&record.image(&self.folder), existing)?;
        atomic_file::write_private(&self.folder.join(RECORD), &serde_json::to_vec(&record)?)?;
        let _ = std::fs::remove_file(self.folder.join(FAILURE));
        self.note_check();
        Ok(record.image(&self.folder))
    }

    /// Any other failure may lie in one process's flags or credentials.
    fn note_failure(&self, error: &anyhow::Error) {
        if Failure::is_outage(error)
            && let Ok(json) = serde_json::to_vec(&Message::from(error))
        {
            let _ = atomic_file::write_private(&self.folder.join(FAILURE), &json);
        }
    }

    /// Opening the file makes NFS fetch its attributes anew.
    fn time_of(&self, name: &str) -> Option<SystemTime> {
        std::fs::File::open(self.folder.join(name)).and_then(|file| file.metadata()?.modified()).ok()
    }

    fn was_checked_lately(&self) -> bool {
        let checked = self.time_of(RECORD);
        // The file server's clock may be ahead of this node's.
        let age = checked.map(|time| SystemTime::now().duration_since(time).unwrap_or_else(|ahead| ahead.duration()));
        age.is_some_and(|age| age < Duration::from_secs(self.fetch.settings.registry.recheck_seconds))
    }

    fn note_check(&self) {
        let (now, flags) = (TimeSpec::UTIME_NOW, UtimensatFlags::NoFollowSymlink);
        let _ = utimensat(AT_FDCWD, &self.folder.join(RECORD), &now, &now, flags);
    }
}
