//! Claims on GPUs where no scheduler hands them out.
//!
//! A claim is a name in the abstract socket namespace. All users of a node see it, there is no file to prepare or
//! swap, and the kernel frees it when the job's last process has gone, however it went.

use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, bind, socket};

use crate::host::devices::Gpu;

const TURN_TRIES: u32 = 2000;
const TURN_PAUSE: Duration = Duration::from_millis(1);

/// `None` if another launch holds it. `instance` is the name of a MIG instance or of a GPU that procfs does not know.
pub fn claim(gpu: Option<&Gpu>, instance: &str) -> nix::Result<Option<OwnedFd>> {
    match gpu {
        Some(Gpu { bus: Some(bus), minor, .. }) => hold(&format!("gpu/{minor}/{bus}")),
        Some(gpu) => hold(&format!("gpu/{}", gpu.minor)),
        None => hold(&format!("gpu/{:016x}", xxhash_rust::xxh3::xxh3_64(instance.as_bytes()))),
    }
}

/// Launches pick in turn, or two that each want two GPUs could take one each and both fail. The claims themselves
/// keep picks apart, so a turn that never comes is not waited for.
pub fn await_turn() -> Option<OwnedFd> {
    for _ in 0..TURN_TRIES {
        match hold("picking") {
            Ok(None) => std::thread::sleep(TURN_PAUSE),
            outcome => return outcome.ok()?,
        }
    }
    None
}

fn hold(name: &str) -> nix::Result<Option<OwnedFd>> {
    // It never listens, so nobody can connect or send to it.
    let holder = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    match bind(holder.as_raw_fd(), &UnixAddr::new_abstract(format!("gpurun/{name}").as_bytes())?) {
        Err(Errno::EADDRINUSE) => Ok(None),
        outcome => outcome.map(|()| Some(holder)),
    }
}
