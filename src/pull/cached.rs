//! One source in the cache, and when its server is asked again.
//!
//! A launch trusts the latest answer for a minute, so that a job's ranks ask once between them. After that one of them
//! asks, briefly; if no answer comes, the cached image runs. `pull` and `build` always ask.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::remote::retry::{Failure, Patience};
use super::{Conversion, Fetch, Source};
use crate::cache::images::{Entry, Record};
use crate::report::{self, message};

const LAUNCH_PATIENCE: Duration = Duration::from_secs(3);
const PULL_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Launch,
    Pull,
}

pub struct Cached<'a> {
    entry: Entry,
    source: &'a Source,
    fetch: &'a Fetch<'a>,
}

impl<'a> Cached<'a> {
    /// `None` if there is no cache.
    pub fn find(source: &'a Source, fetch: &'a Fetch) -> Option<Cached<'a>> {
        let key = [source.key(), format!("\0{}", fetch.request.platform).into()].concat();
        Some(Cached { entry: fetch.cache()?.entry(&key), source, fetch })
    }

    /// The image, if a launch may use it without asking anybody.
    pub fn trusted_image(&self) -> Option<PathBuf> {
        let (record, lately) =
            (self.usable_record()?, Duration::from_secs(self.fetch.settings.registry.recheck_seconds));
        let is_trusted = self.source.fixed_version().is_some() || self.entry.was_checked_within(lately);
        is_trusted.then(|| self.entry.image(&record))
    }

    /// Brings the entry up to date. `None` if the cache cannot be written and has no image to offer.
    pub fn obtain(&self, purpose: Purpose) -> Result<Option<PathBuf>> {
        let (entry, writable) = (&self.entry, self.entry.prepare());
        // Those who waited take the outcome of the attempt that they waited for, and do not each repeat it.
        let (earlier_check, earlier_failure) = (entry.checked(), entry.failure());
        let is_answered = || entry.checked() != earlier_check && self.usable_record().is_some();
        let is_settled = || purpose == Purpose::Launch && (is_answered() || self.trusted_image().is_some());
        let _lock = entry.lock(self.source, is_settled);
        let record = self.usable_record();
        let cached = record.as_ref().map(|record| entry.image(record));
        if let Some(record) = &record
            && (is_settled() || self.will_do(record, purpose)?)
        {
            return Ok(cached);
        }
        if let Err(error) = writable {
            report::warning(message!("going without a cache").because(error).without_hints());
            return Ok(None);
        }
        if cached.is_none()
            && let Some((failure, _)) = entry.failure().filter(|latest| Some(latest) != earlier_failure.as_ref())
        {
            bail!(failure);
        }
        let error = match self.fill() {
            Ok(image) => return Ok(Some(image)),
            Err(error) => error,
        };
        // Any other failure may lie in one process's flags or credentials.
        if Failure::is_outage(&error) {
            entry.note_failure(&(&error).into());
        }
        if cached.is_none() || purpose == Purpose::Pull {
            return Err(error);
        }
        report::warning(message!("running the cached image, not the newer one").because(error).without_hints());
        entry.note_check();
        Ok(cached)
    }

    fn usable_record(&self) -> Option<Record> {
        let has_version = |record: &Record| self.source.fixed_version().is_none_or(|fixed| fixed == record.version);
        self.entry.record().filter(|record| has_version(record) && self.entry.has_image(record))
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
        let patience = if is_pull { Patience::within(PULL_PATIENCE) } else { Patience::OneAttempt(LAUNCH_PATIENCE) };
        match self.source.is_current(&record.version, self.fetch, patience, is_pull) {
            Ok(true) => {}
            Ok(false) => return Ok(false),
            // A refusal is an answer, and whoever pulls wants to hear it.
            Err(error) if is_pull && !Failure::is_outage(&error) => {
                return Err(error).with_context(|| self.source.to_string());
            }
            Err(error) => {
                let say = if is_pull { report::warning } else { report::note };
                say(message!("using the cached copy of {}", self.source).because(error).without_hints());
            }
        }
        self.entry.note_check();
        Ok(true)
    }

    fn fill(&self) -> Result<PathBuf> {
        let verb = if self.source.is_remote() { "fetching" } else { "converting" };
        report::note(format_args!("{verb} {}", self.source));
        let converted = self.source.make(self.fetch, &self.entry.folder, Conversion::default())?;
        let kind = match self.source {
            Source::Registry { scheme: "oras", .. } => "oras",
            Source::Web(_) => "net",
            _ => "oci",
        };
        let source = if self.fetch.request.platform.is_chosen {
            format!("{} ({})", self.source, self.fetch.request.platform)
        } else {
            self.source.to_string()
        };
        let record =
            Record { source, kind: kind.into(), version: converted.version, size: converted.file.region()?.length };
        self.entry.store(converted.file, &record)
    }
}
