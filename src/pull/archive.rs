//! Images on the disk in OCI's or Docker's form: a layout directory, or a tar archive that is read in place.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result, bail, ensure};
use oci_spec::image::{ANNOTATION_REF_NAME, Digest};
use serde::Deserialize;

use super::convert::{self, Conversion, Provenance};
use super::layers::stream::{self, Codec};
use super::layers::{self, Layer, tarball};
use super::paths::split_name;
use super::reference::Reference;
use super::remote::download::Download;
use super::remote::web;
use super::sharing::{Index, Known};
use super::{Fetch, Origin};
use crate::cache::atomic_file::AtomicFile;
use crate::format::digest;
use crate::format::oci::{self, Blob, Configuration, Descriptor, Document, MAX_DOCUMENT_SIZE, MAX_LAYERS, Platform};
use crate::format::region::{Region, RegionReader};
use crate::report::{Message, message};

const INDEX: &str = "index.json";
const DOCKER_MANIFEST: &str = "manifest.json";
/// An image takes a few members for each layer.
const MAX_MEMBERS: usize = 100_000;
const MAX_MEMBER_LINKS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Archive {
    pub path: PathBuf,
    /// A tag, a name or a digest, for an archive of several images.
    pub selector: Option<String>,
    /// Docker 25 and later save both forms in one archive.
    pub prefers_oci: bool,
}

enum Members {
    Directory(PathBuf),
    Tar(HashMap<Box<[u8]>, Member>),
}

enum Member {
    File(Region),
    Link(Box<[u8]>),
}

/// A member that the image is made of.
#[derive(Default)]
struct Part {
    name: String,
    digest: Option<Digest>,
    /// For a layer that the archive need not hold.
    foreign: Option<Blob>,
    may_be_chunked: bool,
}

impl Part {
    fn named(name: impl Into<String>) -> Part {
        Part { name: name.into(), ..Part::default() }
    }

    fn of(entry: &Descriptor) -> Result<Part> {
        let blob = entry.blob()?;
        Ok(Part {
            name: format!("blobs/{}/{}", blob.digest.algorithm(), blob.digest.digest()),
            digest: Some(blob.digest.clone()),
            foreign: (!blob.urls.is_empty()).then_some(blob),
            may_be_chunked: oci::may_be_chunked(entry),
        })
    }

    fn verify(&self, region: &Region) -> Result<()> {
        let outcome = self.digest.iter().try_for_each(|expected| digest::verify_region(region, expected));
        outcome.map_err(|error| message!("{} is damaged", self.name).because(error).hint(SAVE_AGAIN).into())
    }
}

impl Archive {
    /// The file that changes whenever the image does.
    pub fn witness(&self) -> PathBuf {
        let index = [INDEX, DOCKER_MANIFEST].map(|name| self.path.join(name)).into_iter().find(|path| path.exists());
        index.unwrap_or_else(|| self.path.clone())
    }

    pub fn convert(&self, fetch: &Fetch, target: &AtomicFile, conversion: Conversion) -> Result<Option<Index>> {
        let members = Members::open(&self.path, fetch)?;
        let has_index = members.has(INDEX);
        let wants_index = self.prefers_oci || fetch.request.platform.is_chosen || !members.has(DOCKER_MANIFEST);
        let (bootstrap, (config, parts)) = if has_index && wants_index {
            ("oci", self.read_index(&members, &fetch.request.platform)?)
        } else if members.has(DOCKER_MANIFEST) {
            ("docker-archive", self.read_docker_manifest(&members)?)
        } else {
            bail!(
                message!("it has neither {INDEX} nor {DOCKER_MANIFEST}, so it holds no image")
                    .hint("write it with `docker save`; unpack what `docker export` wrote, and name the directory")
            );
        };
        let config = members.document(&config)?;
        let configuration = Configuration::parse(&config)?;
        fetch.request.platform.check(&configuration)?;
        let (mut layers, (to_verify, opened)) = (Vec::new(), mpsc::channel());
        for (part, content_digest) in parts.iter().zip(configuration.content_digests(parts.len())?) {
            let (name, content_digest) =
                (format!("layer {}", part.name), content_digest.filter(|_| !part.may_be_chunked));
            let digest = part.digest.clone();
            layers.push(match part.foreign.as_ref().filter(|_| !members.has(&part.name)) {
                Some(blob) => {
                    let target = fetch.scratch_file()?;
                    let download =
                        Download { name: &name, expected: Some(blob), target: &target, may_go_on: &|_| true };
                    web::download_foreign(&blob.urls, &download)?;
                    let region = target.region()?;
                    Layer {
                        name,
                        size: region.length,
                        digest,
                        content_digest,
                        open: Box::new(move || Ok(layers::stored_in(region.clone()))),
                    }
                }
                None => {
                    let (size, members, to_verify) = (members.region(&part.name)?.length, &members, to_verify.clone());
                    let open = move || {
                        let region = members.region(&part.name)?;
                        to_verify.send((part, region.clone())).ok().context("another layer is damaged")?;
                        Ok(layers::stored_in(region))
                    };
                    Layer { name, size, digest, content_digest, open: Box::new(open) }
                }
            });
        }
        let digest = format!("sha256:{}", digest::sha256(&config));
        let provenance =
            Provenance { bootstrap: bootstrap.into(), from: digest.clone(), origin: Origin { name: None, digest } };
        let known = Known::find(fetch, &layers, conversion);
        // Hashing a layer takes half as long as zstd takes to decompress it, so it goes on beside that.
        std::thread::scope(|scope| {
            let verify = || opened.into_iter().try_for_each(|(part, region): (&Part, Region)| part.verify(&region));
            let verifier = std::thread::Builder::new().spawn_scoped(scope, verify).context("cannot start a thread")?;
            let index = convert::from_layers(fetch, (&layers, &known), &configuration, &provenance, target, conversion);
            drop((layers, to_verify));
            // Damage explains whatever else has gone wrong.
            verifier.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(index)
        })
    }

    fn read_index(&self, members: &Members, platform: &Platform) -> Result<(Part, Vec<Part>)> {
        let index: Document = oci::parse(&members.document(&Part::named(INDEX))?, INDEX)?;
        let images = index.manifests.into_iter().flatten().filter(oci::may_be_image).map(|entry| {
            let names = [ANNOTATION_REF_NAME, "io.containerd.image.name"].map(|key| entry.annotation(key));
            (names.into_iter().flatten().map(str::to_owned).collect(), entry.digest.clone(), entry)
        });
        let named = self.select(images.collect())?;
        let entry = if let [only] = &named[..] { only } else { oci::choose(&named, platform)? };
        let read = |entry: &Descriptor| members.document(&Part::of(entry)?);
        let manifest = oci::find_manifest(read(entry)?, |entries| read(oci::choose(entries, platform)?))?;
        oci::require_tar_layers(&manifest)?;
        Ok((Part::of(&manifest.config)?, manifest.layers.iter().map(Part::of).collect::<Result<_>>()?))
    }

    fn read_docker_manifest(&self, members: &Members) -> Result<(Part, Vec<Part>)> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "PascalCase")]
        struct Saved {
            config: String,
            repo_tags: Option<Vec<String>>,
            layers: Option<Vec<String>>,
        }
        let saved: Vec<Saved> = oci::parse(&members.document(&Part::named(DOCKER_MANIFEST))?, DOCKER_MANIFEST)?;
        let images = (0..).zip(saved).map(|(number, mut image)| {
            let (tags, position) = (image.repo_tags.take().unwrap_or_default(), format!("@{number}"));
            (if tags.is_empty() { vec![position.clone()] } else { tags }, position, image)
        });
        let image = self.select(images.collect())?.swap_remove(0);
        // A configuration is named after its digest. Layers are checked against the digests in it.
        let stem = image.config.rsplit(['/', ':']).next().unwrap_or_default().trim_end_matches(".json");
        let config_digest = digest::parse(&format!("sha256:{stem}")).ok();
        let layers = image.layers.unwrap_or_default();
        ensure!(layers.len() <= MAX_LAYERS, "it has more than {MAX_LAYERS} layers");
        Ok((Part { digest: config_digest, ..Part::named(image.config) }, layers.into_iter().map(Part::named).collect()))
    }

    /// Takes each image with its names and its identifier. The result is never empty.
    fn select<T>(&self, mut images: Vec<(Vec<String>, String, T)>) -> Result<Vec<T>> {
        let names: BTreeSet<String> = images.iter().filter_map(|image| image.0.first().cloned()).collect();
        let is_one_image = names.len() <= 1 || images.iter().all(|image| image.1 == images[0].1);
        let listed = names.into_iter().take(20).collect::<Vec<_>>().join(", ");
        if let Some(wanted) = self.selector.as_deref().or((!is_one_image).then_some("latest")) {
            let in_full = |name: &str| Reference::parse(name).ok().map(|reference| reference.to_string());
            let matches = |name: &String| name == wanted || in_full(name).is_some_and(|it| Some(it) == in_full(wanted));
            let is_exact = |(names, id, _): &(Vec<String>, String, T)| id == wanted || names.iter().any(matches);
            if images.iter().any(is_exact) {
                images.retain(is_exact);
            } else {
                // A tag alone will do where only one name has it.
                let tag = format!(":{wanted}");
                images.retain(|(names, _, _)| names.iter().any(|name| name.ends_with(&tag)));
                ensure!(
                    images.len() == 1,
                    message!(
                        "it has {}",
                        self.selector.as_ref().map_or("several images".into(), |name| format!("no image named {name}"))
                    )
                    .hint(format!("add one of these to its path, after a colon: {listed}"))
                );
            }
        }
        ensure!(!images.is_empty(), "it lists no image");
        Ok(images.into_iter().map(|image| image.2).collect())
    }
}

/// Whether a directory is an OCI layout, or a file a tar archive, compressed or not.
pub fn is_archive(path: &Path, is_directory: bool) -> bool {
    if is_directory {
        return path.join("oci-layout").exists() && path.join(INDEX).exists();
    }
    let is_tar = |start: &[u8]| start.get(257..262) == Some(b"ustar");
    let start_of = |source: &mut dyn Read| {
        let mut start = [0; 512];
        source.read_exact(&mut start).map(|()| start)
    };
    let Ok(whole) = open_regular(path) else { return false };
    match start_of(&mut RegionReader(whole.clone())) {
        Ok(start) if Codec::of(&start).is_none() => is_tar(&start),
        _ => stream::decompress(RegionReader(whole)).and_then(|mut it| start_of(&mut it)).is_ok_and(|it| is_tar(&it)),
    }
}

impl Members {
    fn open(path: &Path, fetch: &Fetch) -> Result<Members> {
        if path.is_dir() {
            return Ok(Members::Directory(path.to_owned()));
        }
        let mut whole = open_regular(path)?;
        let mut start = [0; 8];
        if whole.read_exact_at(&mut start, 0).is_ok() && Codec::of(&start).is_some() {
            whole = decompressed(whole, fetch)?;
        }
        let mut reader = tarball::Reader::new(BufReader::with_capacity(4096, &*whole.file));
        io::Seek::rewind(&mut &*whole.file)?;
        let mut members = HashMap::new();
        while let Some(entry) = reader.next_entry().map_err(|error| Message::from(error).hint(SAVE_AGAIN))? {
            let (start, length) = reader.jump_over_content()?;
            ensure!(start + length <= whole.length, message!("the tar archive is cut short").hint(SAVE_AGAIN));
            ensure!(members.len() < MAX_MEMBERS, "it has more than {MAX_MEMBERS} members, so it is no saved image");
            let Ok(name) = layers::clean(&entry.path) else { continue };
            let member = match entry.kind {
                tarball::Kind::File => Ok(Member::File(Region { file: whole.file.clone(), start, length })),
                tarball::Kind::HardLink => layers::clean(&entry.target).map(Member::Link),
                tarball::Kind::Symlink => {
                    layers::clean(&[split_name(&name).0, &entry.target].join(&b'/')).map(Member::Link)
                }
                _ => continue,
            };
            members.extend(member.map(|member| (name, member)));
        }
        Ok(Members::Tar(members))
    }

    fn has(&self, name: &str) -> bool {
        self.region(name).is_ok()
    }

    fn region(&self, name: &str) -> Result<Region> {
        let cleaned = layers::clean(name.as_bytes()).with_context(|| name.to_owned())?;
        let lacking = || message!("it lacks {name}").hint(SAVE_AGAIN).into();
        match self {
            Members::Directory(folder) => match open_regular(&folder.join(&*String::from_utf8_lossy(&cleaned))) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Err(lacking()),
                opened => opened.with_context(|| name.to_owned()),
            },
            Members::Tar(members) => {
                let mut next = &cleaned;
                for _ in 0..MAX_MEMBER_LINKS {
                    match members.get(next) {
                        Some(Member::File(region)) => return Ok(region.clone()),
                        Some(Member::Link(target)) => next = target,
                        None => break,
                    }
                }
                Err(lacking())
            }
        }
    }

    fn document(&self, part: &Part) -> Result<Vec<u8>> {
        let region = self.region(&part.name)?;
        ensure!(region.length <= MAX_DOCUMENT_SIZE, "{} is larger than 16 MiB", part.name);
        part.verify(&region)?;
        let mut bytes = Vec::new();
        RegionReader(region).take(MAX_DOCUMENT_SIZE).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

const SAVE_AGAIN: &str = "save or copy the image again";

pub fn open_regular(path: &Path) -> io::Result<Region> {
    let (file, length) = crate::sys::file::open_regular(path).map_err(|error| match error.kind() {
        io::ErrorKind::InvalidInput => {
            io::Error::other(Message::from(error).hint("save the image in a file, and name that"))
        }
        _ => error,
    })?;
    Ok(Region { file: Arc::new(file), start: 0, length })
}

/// Members are read out of order, which a compressed archive does not allow.
fn decompressed(whole: Region, fetch: &Fetch) -> Result<Region> {
    let plain = fetch.scratch_file()?;
    let mut target = io::BufWriter::with_capacity(1 << 20, &*plain.file);
    let copied = io::copy(&mut stream::decompress(RegionReader(whole))?, &mut target);
    copied.and_then(|_| io::Write::flush(&mut target)).map_err(|error| match error.raw_os_error() {
        Some(_) => plain.failure(&error),
        None => message!("cannot decompress it").because(error).hint(SAVE_AGAIN).into(),
    })?;
    Ok(plain.region()?)
}
