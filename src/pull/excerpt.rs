//! An OCI image as a tree that holds only parts of its files, for a reader that knows which parts it needs.
//!
//! The layers stream by once. The names stay in memory, and the parts go into one temporary file, as they are.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use nix::errno::Errno;

use super::cached::Cached;
use super::job::FirstAnswer;
use super::layers::{self, Layer, Store};
use super::trust::Demand;
use super::{Conversion, Fetch, Source};
use crate::cache::atomic_file::AtomicFile;
use crate::cache::folders;
use crate::format::oci::Configuration;
use crate::format::squashfs::write::{Body, Catalogue, ContentId, NodeIndex};
use crate::format::tree::{Attributes, Entry, Kind, NodeId, Tree};
use crate::image::Image;
use crate::report::progress::Task;
use crate::request::fetch::FetchRequest;
use crate::request::settings::Settings;
use crate::sys::lock;

/// Takes a file's path, size and content, and passes the parts to keep on, each with its offset, in ascending order.
pub type Sieve = fn(&Path, u64, &mut dyn Read, &mut dyn FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()>;

pub enum Readable {
    Image(Box<Image>),
    /// `config` is the part of the OCI configuration that says how to run it, under its key.
    Layers {
        tree: Arc<dyn Tree>,
        config: Vec<u8>,
        architecture: Option<String>,
    },
}

/// Takes the layers in place of a conversion.
pub struct Excerpting {
    sieve: Sieve,
    result: Mutex<Option<Readable>>,
}

/// Opens whatever names an image, and converts no layers. It may leave threads behind.
pub fn open_to_read(reference: &OsStr, request: &FetchRequest, settings: &Settings, sieve: Sieve) -> Result<Readable> {
    let as_image = |image: Image| Readable::Image(image.into());
    let source = Source::parse(reference)?;
    // The parts of PyTorch take 2 GB.
    let folder = request.tmpdir.clone().unwrap_or_else(|| folders::on_disk(request.temporary_folder()));
    let request = FetchRequest { tmpdir: Some(folder), ..request.clone() };
    let mut fetch = Fetch::new(&request, settings);
    let has_layers = matches!(source, Source::Archive(_) | Source::Registry { scheme: "docker", .. });
    // An image that was converted for a launch is quicker to read, and serves when its registry does not answer.
    let job = FirstAnswer::about(&source, &fetch);
    if !has_layers
        || Demand::find(&request, settings).is_some()
        || Cached::find(&source, &fetch, &job).is_some_and(|cached| cached.is_current())
    {
        // What goes into the cache must be for the processor that it is filed under.
        let mut exact = request.clone();
        exact.platform.takes_any = false;
        return super::open(reference, &exact, settings).map(as_image);
    }
    fetch.excerpting = Some(Excerpting { sieve, result: Mutex::default() });
    let converted = source.make(&fetch, &request.temporary_folder(), Conversion::default())?;
    match fetch.excerpting.and_then(|excerpting| lock(&excerpting.result).take()) {
        Some(layers) => Ok(layers),
        // The registry held an image file.
        None => Image::open(&converted.file.path()).map(as_image),
    }
}

impl Excerpting {
    /// It is called again if a layer that it read has turned out to be wrong.
    pub fn take(&self, layers: &[Layer], configuration: &Configuration, target: &AtomicFile) -> Result<()> {
        let task = Task::start("reading", Some(layers.iter().fold(0, |sum, layer| layer.size.saturating_add(sum))));
        (&*target.file).rewind()?;
        let output = BufWriter::with_capacity(1 << 20, &*target.file);
        let mut parts = Parts { sieve: self.sieve, target, output, length: 0, files: vec![Content::default()] };
        let catalogue = layers::flatten(layers, &mut parts, &task)?;
        parts.output.flush().map_err(|error| target.failure(&error))?;
        let tree = Arc::new(Excerpt { catalogue, files: parts.files, store: target.file.clone() });
        let config = [b"{\"config\":", &configuration.runtime_json[..], b"}"].concat();
        let architecture = configuration.architecture().map(str::to_owned);
        *lock(&self.result) = Some(Readable::Layers { tree, config, architecture });
        Ok(())
    }
}

#[derive(Default)]
struct Content {
    size: u64,
    /// In ascending order.
    parts: Vec<Part>,
}

struct Part {
    offset: u64,
    length: u64,
    stored_at: u64,
}

struct Parts<'a> {
    sieve: Sieve,
    target: &'a AtomicFile,
    output: BufWriter<&'a File>,
    length: u64,
    /// By the id of their content.
    files: Vec<Content>,
}

impl Store for Parts<'_> {
    fn store(&mut self, path: &[u8], content: &mut dyn Read, size: u64) -> Result<ContentId> {
        let (mut parts, mut failure) = (Vec::<Part>::new(), None);
        let sieved = (self.sieve)(OsStr::from_bytes(path).as_ref(), size, content, &mut |offset, bytes| {
            let length = bytes.len() as u64;
            self.output.write_all(bytes).inspect_err(|error| failure = Some(self.target.failure(error)))?;
            match parts.last_mut() {
                Some(last) if last.offset + last.length == offset => last.length += length,
                _ => parts.push(Part { offset, length, stored_at: self.length }),
            }
            self.length += length;
            Ok(())
        });
        // A full disk is not the fault of the file that was being read.
        failure.map_or(sieved.map_err(Into::into), Err)?;
        parts.shrink_to_fit();
        self.files.push(Content { size, parts });
        Ok(ContentId(self.files.len() as u32 - 1))
    }
}

struct Excerpt {
    catalogue: Catalogue,
    files: Vec<Content>,
    store: Arc<File>,
}

impl Excerpt {
    fn body(&self, id: NodeId) -> &Body {
        &self.catalogue.node(NodeIndex(id as u32)).body
    }
}

impl Tree for Excerpt {
    fn root(&self) -> NodeId {
        Catalogue::ROOT.0.into()
    }

    fn attributes(&self, id: NodeId) -> io::Result<Attributes> {
        let node = self.catalogue.node(NodeIndex(id as u32));
        let (kind, size) = match &node.body {
            Body::Directory(_) => (Kind::Directory, 0),
            Body::File(content) => (Kind::File, self.files[content.0 as usize].size),
            Body::Symlink(_) => (Kind::Symlink, 0),
            Body::Fifo => (Kind::Fifo, 0),
            Body::Whiteout => (Kind::CharacterDevice, 0),
            Body::Socket => (Kind::Socket, 0),
        };
        Ok(Attributes { kind, permissions: node.permissions, size, modified: node.modified, links: 1, device: 0 })
    }

    fn lookup(&self, directory: NodeId, name: &OsStr) -> io::Result<Option<NodeId>> {
        Ok(self.catalogue.child(NodeIndex(directory as u32), name).map(|node| node.0.into()))
    }

    fn list(
        &self,
        directory: NodeId,
        position: u64,
        visit: &mut dyn FnMut(Entry) -> ControlFlow<()>,
    ) -> io::Result<()> {
        for (next, (name, node)) in
            (1..).zip(self.catalogue.children(NodeIndex(directory as u32))).skip(position as usize)
        {
            let id = node.0.into();
            if visit(Entry { name, id, kind: self.attributes(id)?.kind, next }).is_break() {
                break;
            }
        }
        Ok(())
    }

    fn read_link(&self, id: NodeId) -> io::Result<PathBuf> {
        if let Body::Symlink(target) = self.body(id) { Ok(target.into()) } else { Err(Errno::EINVAL.into()) }
    }

    fn read_at(&self, id: NodeId, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let Body::File(content) = self.body(id) else { return Err(Errno::EINVAL.into()) };
        let Content { size, parts } = &self.files[content.0 as usize];
        let length = size.saturating_sub(offset).min(buffer.len() as u64);
        buffer[..length as usize].fill(0);
        let first = parts.partition_point(|part| part.offset + part.length <= offset);
        for part in parts[first..].iter().take_while(|part| part.offset < offset + length) {
            let (start, end) = (part.offset.max(offset), (part.offset + part.length).min(offset + length));
            let into = &mut buffer[(start - offset) as usize..(end - offset) as usize];
            self.store.read_exact_at(into, part.stored_at + start - part.offset)?;
        }
        Ok(length as usize)
    }

    fn xattrs(&self, _: NodeId) -> io::Result<Vec<(OsString, Vec<u8>)>> {
        Ok(Vec::new())
    }
}
