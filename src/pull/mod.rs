//! Fetches, converts and caches images.
//!
//! A `source` is read through `remote` or `archive`, its `layers` stream through `convert` into an atomic file, and
//! that becomes a `cached` image or the user's `output`. All of it runs in a child process.

mod archive;
mod cached;
mod convert;
mod converted;
pub mod credentials;
mod excerpt;
mod fetch;
mod job;
pub mod layers;
mod migration;
mod output;
mod paths;
pub mod reference;
mod remote;
mod source;

use std::ffi::OsStr;
use std::path::PathBuf;

use anyhow::Result;

use self::cached::Cached;
pub use self::convert::Conversion;
use self::converted::Converted;
pub use self::excerpt::{Readable, open_to_read};
pub use self::fetch::Fetch;
use self::job::FirstAnswer;
pub use self::output::Output;
pub use self::remote::repository::check_login;
pub use self::source::Source;
use crate::cache::atomic_file::{self, Existing};
use crate::format::squashfs::write::{Compression, Packing};
use crate::image::Image;
use crate::image::content::Content;
use crate::report::Message;
use crate::request::FetchRequest;
use crate::request::settings::Settings;
use crate::sys::{child, namespace};

/// Images are executable: their first line names `run-singularity`.
const IMAGE_MODE: u32 = 0o755;
const TASK: &str = "prepare the image";

/// Opens whatever names an image, fetching and converting it if need be. The caller still has one thread afterwards.
pub fn open(reference: &OsStr, request: &FetchRequest, settings: &Settings) -> Result<Image> {
    // The usual image is opened only once: on Lustre, each time is a request to the metadata server.
    if !reference.as_encoded_bytes().contains(&b':')
        && let Ok(Content::Sif(file)) = Content::open(reference.as_ref())
        && file.sif.root().is_some()
    {
        return Image::of_sif(file, reference.as_ref());
    }
    let source = match Source::parse(reference)? {
        Source::Plain(path) => return Image::open(&path),
        source => source,
    };
    let fetch = &Fetch::new(request, settings);
    let job = FirstAnswer::about(&source, fetch);
    let entry = Cached::find(&source, fetch, &job);
    if let Some(path) = entry.as_ref().and_then(Cached::ready_image) {
        return Image::open(&path).inspect(mark_in_use);
    }
    let (path, is_temporary) = child::run(TASK, || {
        let cached = entry.map_or(Ok(None), |entry| entry.for_launch())?;
        let is_temporary = cached.is_none();
        let path = cached.map_or_else(|| make_temporary(&source, fetch, &job), Ok)?;
        Ok((path.into_os_string(), is_temporary))
    })?;
    let image = Image::open(path.as_ref()).inspect(mark_in_use);
    if is_temporary {
        let _ = std::fs::remove_file(path);
    }
    image
}

fn mark_in_use(image: &Image) {
    image.root.region().inspect(|region| crate::cache::images::mark_in_use(&region.file));
}

fn make_temporary(source: &Source, fetch: &Fetch, job: &FirstAnswer) -> Result<PathBuf> {
    let folder = &fetch.request.temporary_folder();
    let make =
        |version: Option<&str>| source.make_version(version, fetch, folder, for_brief_use(Conversion::default()));
    let mut converted = make(job.version().as_deref())?;
    let first = job.settle(&converted.version);
    if first != converted.version {
        converted = make(Some(&first))?;
    }
    let name = tempfile::Builder::new().prefix("gpurun-").suffix(".sif").tempfile_in(folder);
    let name = name.map_err(|error| atomic_file::unwritable(folder, &error))?.into_temp_path();
    converted.file.publish(&name, Existing::Replace)?;
    Ok(name.keep()?)
}

/// An image that is read once and dropped is not worth compressing well.
fn for_brief_use(conversion: Conversion) -> Conversion {
    Conversion { packing: Packing::new(Compression::Lz4), is_brief: true, ..conversion }
}

/// Writes `source` as a SIF or a sandbox, with whichever of Singularity's standard files it lacks. The caller still
/// has one thread afterwards.
pub fn build(source: &OsStr, output: &Output, request: &FetchRequest, settings: &Settings) -> Result<()> {
    let source = if output.conversion.is_data { Source::Plain(source.into()) } else { Source::parse(source)? };
    output.check()?;
    let fetch = &Fetch::new(request, settings);
    let is_directory = matches!(&source, Source::Plain(path) if path.is_dir());
    let is_denial = |error: &std::io::Error| error.kind() == std::io::ErrorKind::PermissionDenied;
    let denial = child::run(TASK, || match write_output(&source, output, fetch) {
        Err(error) if is_directory && error.chain().any(|cause| cause.downcast_ref().is_some_and(is_denial)) => {
            Ok(Some(Message::from(error)))
        }
        outcome => outcome.map(|()| None),
    })?;
    let Some(denial) = denial else { return Ok(()) };
    // Trees hold files that not even their owner may read, such as Red Hat's /etc/shadow.
    child::run(TASK, || {
        namespace::enter_user(false).map_err(|_| denial)?;
        write_output(&source, output, fetch)
    })
}

fn write_output(source: &Source, output: &Output, fetch: &Fetch) -> Result<()> {
    let job = FirstAnswer::about(source, fetch);
    let make = |conversion| {
        source.make(fetch, output.folder(), conversion).inspect(|made| job.settle_after_pull(source, &made.version))
    };
    let entry = (source.is_remote() && output.conversion.is_default()).then(|| Cached::find(source, fetch, &job));
    match entry.flatten().map_or(Ok(None), |entry| entry.for_pull())? {
        Some(image) if output.is_sandbox => output.publish_sandbox(&image),
        Some(image) => output.publish_copy(&image),
        None if output.is_sandbox => {
            // The place that has room for the sandbox is the likeliest to have room for this file.
            let converted = make(for_brief_use(output.conversion))?;
            output.publish_sandbox(&converted.file.path())
        }
        None => output.publish_file(make(output.conversion)?.file),
    }
}

/// Property tests run the same cases every time.
#[cfg(test)]
pub(crate) fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(4);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
