//! The threads that serve one mount. There is one at first, and more as requests overlap.

use std::fs::File;
use std::io::{self, IoSlice, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use nix::errno::Errno;

use super::answers::{Failure, Filesystem, Reply};
use super::lifetime::{self, Hold};
use super::prefetch::Prefetcher;
use super::protocol::{self, Operation, REQUEST_SIZE, Request};
use super::shelf::DiskShelf;
use super::{complaint, resources};

const MOST_WORKERS: usize = 12;

/// What makes an export faster, where the settings allow it.
pub struct Helpers {
    pub shelf: Option<Arc<DiskShelf>>,
    pub prefetcher: Option<Arc<Prefetcher>>,
}

pub struct Session {
    pub helpers: Helpers,
    device: File,
    image: PathBuf,
    filesystem: Filesystem,
    hold: Hold,
    workers: AtomicUsize,
    busy: AtomicUsize,
    has_complained: AtomicBool,
}

impl Session {
    pub fn new(device: File, image: PathBuf, filesystem: Filesystem, helpers: Helpers) -> Arc<Session> {
        let hold = Hold::new();
        Arc::new(Session {
            helpers,
            device,
            image,
            filesystem,
            hold,
            workers: 0.into(),
            busy: 0.into(),
            has_complained: false.into(),
        })
    }

    /// Call it once the device is mounted: until then it cannot be read.
    pub fn add_worker(self: &Arc<Self>) -> io::Result<()> {
        self.workers.fetch_add(1, Relaxed);
        let session = self.clone();
        resources::spawn("gpurun-serve", move || session.work())
    }

    /// Lets go of what only speeds up the next request.
    pub fn rest(&self) {
        self.helpers.shelf.iter().for_each(|shelf| shelf.rest());
        self.filesystem.squashfs.iter().for_each(|squashfs| squashfs.forget());
    }

    pub fn is_on_slow_storage(&self) -> bool {
        self.filesystem.squashfs.as_ref().is_some_and(|squashfs| squashfs.is_on_slow_storage())
    }

    fn work(self: Arc<Self>) {
        let (mut buffer, mut reply) = (vec![0; REQUEST_SIZE], Reply::default());
        loop {
            match (&self.device).read(&mut buffer) {
                Ok(length) => {
                    Request::parse(&buffer[..length]).iter().for_each(|request| self.serve(request, &mut reply))
                }
                // `ENOENT` is a request that was withdrawn.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINTR | libc::EAGAIN)) => {}
                Err(_) => return self.hold.release(),
            }
        }
    }

    fn serve(self: &Arc<Self>, request: &Request, reply: &mut Reply) {
        if matches!(request.operation, Operation::Notice) {
            return;
        }
        lifetime::note_activity();
        let busy = self.busy.fetch_add(1, Relaxed) + 1;
        if matches!(request.operation, Operation::Read { .. })
            && busy == self.workers.load(Relaxed)
            && busy < self.most_workers()
        {
            // Those that exist go on if no thread can be had.
            let _ = self.add_worker();
        }
        let prefetcher = self.helpers.prefetcher.as_ref();
        let answer = AssertUnwindSafe(|| {
            prefetcher.inspect(|prefetcher| prefetcher.observe(request, self.is_on_slow_storage()));
            self.filesystem.answer(request, reply, &mut |parent, name, node| {
                prefetcher.inspect(|prefetcher| prefetcher.witness(parent, name, node));
            })
        });
        let outcome = catch_unwind(answer).unwrap_or_else(|_| Err(io::Error::other("gpurun has a bug").into()));
        let error = outcome.err().map(|failure| match failure {
            Failure::Refused(errno) => errno,
            Failure::Unreadable(error) => {
                let is_guess = prefetcher.is_some_and(|prefetcher| prefetcher.is_fetcher(request.asker));
                if !is_guess && !self.has_complained.swap(true, Relaxed) {
                    self.has_complained.store(complaint::deliver(request.asker, &self.image, &error).is_ok(), Relaxed);
                }
                Errno::EIO
            }
        });
        self.send(request.unique, reply, error);
        reply.body.0.clear();
        reply.pieces.clear();
        self.helpers.shelf.iter().for_each(|shelf| shelf.flush());
        self.busy.fetch_sub(1, Relaxed);
    }

    fn most_workers(&self) -> usize {
        if self.is_on_slow_storage() { MOST_WORKERS } else { (resources::cpus() + 1).min(MOST_WORKERS) }
    }

    /// A failed read sends no content at all, since a short one would be taken for the end of the file.
    fn send(&self, unique: u64, reply: &Reply, error: Option<Errno>) {
        let mut slices = vec![IoSlice::new(&[])];
        if error.is_none() {
            slices.push(IoSlice::new(&reply.body.0));
            slices.extend(reply.pieces.iter().map(|piece| IoSlice::new(piece)));
        }
        let header = protocol::reply_header(unique, slices.iter().map(|slice| slice.len()).sum(), error);
        slices[0] = IoSlice::new(&header);
        // It fails only when the asker or the mount has gone.
        let _ = (&self.device).write_vectored(&slices);
    }
}
