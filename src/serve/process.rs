//! The server's process. It stays in the host's mount namespace and reads images by descriptor.

use std::fs::File;
use std::io::{self, PipeReader, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use caps::{CapSet, Capability, CapsHashSet};
use nix::sched::CpuSet;
use nix::unistd::{getegid, geteuid};

use super::answers::Filesystem;
use super::lifetime::{Activity, Hold};
use super::prefetch::Prefetcher;
use super::resources::Cpus;
use super::session::{Helpers, Session};
use super::stubs::Stubbed;
use super::{Control, Export, RELEASED, Reader, RendezvousThread, resources};
use crate::image::layer::Layer;
use crate::sys::memory;
use crate::sys::process::exit_now;

/// How long caches are kept for storage on which filling them again is dear.
const SLOW_STORAGE_GRACE: Duration = Duration::from_millis(300);

/// How often a busy server saves its profile.
const SAVING_INTERVAL: Duration = Duration::from_millis(200);

/// The state that all of the server's threads share. Each export has the rest in its [`Session`].
pub struct Shared {
    pub cpus: Cpus,
    pub activity: Activity,
}

/// An export, with what the launcher has given it.
pub struct Assignment {
    pub export: Export,
    pub device: File,
    /// For its caches.
    pub memory: usize,
    pub prefetches: bool,
}

impl Assignment {
    fn into_session(self, shared: &Arc<Shared>, hold: &Arc<Hold>) -> Arc<Session> {
        let Assignment { export: Export { reader, stubs, is_layer }, device, memory, prefetches } = self;
        reader.squashfs.iter().for_each(|squashfs| squashfs.set_memory(memory));
        let (size, prefetcher) = (reader.size(), prefetches.then(|| Prefetcher::new(reader.clone(), memory / 2)));
        let Reader { volume, tree, squashfs, block_cache, .. } = reader;
        let filesystem = Filesystem {
            tree: Stubbed::new(if is_layer { Arc::new(Layer(tree)) } else { tree }, &stubs),
            has_xattrs: is_layer || squashfs.as_ref().is_none_or(|squashfs| squashfs.has_xattrs()),
            squashfs,
            size,
            owner: (geteuid().as_raw(), getegid().as_raw()),
            features: 0.into(),
            credit: 0.into(),
        };
        Session::new(device, volume.path, filesystem, Helpers { block_cache, prefetcher }, shared.clone(), hold.clone())
    }
}

/// Returns only if the launch is abandoned.
pub fn run(
    assignments: Vec<Assignment>,
    news: PipeReader,
    rendezvous: Option<RendezvousThread>,
    withheld: Option<CpuSet>,
) -> u8 {
    let hold = Arc::new(Hold);
    let shared = Arc::new(Shared { cpus: Cpus::new(withheld), activity: Activity::default() });
    drop_capabilities();
    resources::lift_soft_limits();
    memory::keep_freed();
    let sessions: Vec<_> = assignments.into_iter().map(|assignment| assignment.into_session(&shared, &hold)).collect();
    let first = sessions.first().cloned();
    if first.is_some() && next_word(&news).is_err() {
        return 1;
    }
    let is_simple = sessions.len() == 1 && rendezvous.is_none();
    let manage = move || {
        if follow_launcher(news, &sessions).is_err() {
            exit_now(1);
        }
        if let Some(rendezvous) = rendezvous {
            start_rendezvous(rendezvous, Control(shared.clone()), hold.clone());
        }
        drop(hold);
        keep_house(&shared, &sessions)
    };
    let start_managing = move || resources::spawn("gpurun-house", manage);
    // Starting a thread is a thirtieth of a launch. With one mount and no ranks it can wait, and the job can do without.
    let mut after_launch = None;
    if is_simple {
        after_launch = Some(|| drop(start_managing()));
    } else if start_managing().is_err() {
        return 1;
    }
    if let Some(session) = first {
        session.work(after_launch);
    }
    loop {
        std::thread::park();
    }
}

fn next_word(mut news: &PipeReader) -> io::Result<u64> {
    let mut word = [0; 8];
    news.read_exact(&mut word).map(|()| u64::from_ne_bytes(word))
}

fn follow_launcher(news: PipeReader, sessions: &[Arc<Session>]) -> io::Result<()> {
    loop {
        match next_word(&news)? {
            RELEASED => break,
            index => sessions[index as usize].add_worker()?,
        }
    }
    for session in sessions {
        let device = next_word(&news)?;
        session.helpers.prefetcher.iter().for_each(|prefetcher| prefetcher.set_device(device));
    }
    Ok(())
}

fn start_rendezvous(RendezvousThread { run, .. }: RendezvousThread, control: Control, hold: Arc<Hold>) {
    let _ = resources::spawn("gpurun-ranks", move || {
        run(control);
        drop(hold);
    });
}

fn keep_house(shared: &Shared, sessions: &[Arc<Session>]) -> ! {
    let mut saved = Instant::now();
    shared.activity.watch(|quiet| {
        shared.cpus.spread();
        !rest_and_save(sessions, quiet, &mut saved)
    })
}

/// Returns whether the sessions have rested.
fn rest_and_save(sessions: &[Arc<Session>], quiet: Duration, saved: &mut Instant) -> bool {
    let is_slow = sessions.iter().any(|session| session.is_on_slow_storage());
    let rests = quiet > if is_slow { SLOW_STORAGE_GRACE } else { Duration::ZERO };
    if rests {
        sessions.iter().for_each(|session| session.rest());
        memory::return_freed();
    }
    if !quiet.is_zero() || saved.elapsed() >= SAVING_INTERVAL {
        sessions.iter().flat_map(|session| &session.helpers.prefetcher).for_each(|prefetcher| prefetcher.save());
        *saved = Instant::now();
    }
    rests
}

/// Under `--fakeroot` the job has capabilities in its namespace, and the server cannot reach the job's standard error
/// or root directory without the one for tracing. That gives nothing that the user lacked outside.
fn drop_capabilities() {
    let is_fakeroot = geteuid().is_root() && !super::has_many_users();
    let kept: CapsHashSet = is_fakeroot.then_some(Capability::CAP_SYS_PTRACE).into_iter().collect();
    let _ = caps::clear(None, CapSet::Inheritable);
    let _ = (caps::set(None, CapSet::Effective, &kept), caps::set(None, CapSet::Permitted, &kept));
    let _ = nix::sys::prctl::set_no_new_privs();
}
