//! Gives up the capabilities that came with the user namespace, but for those that the command is to keep.

use anyhow::{Context, Result};
use caps::errors::CapsError;
use caps::{CapSet, CapsHashSet};

use crate::request::capabilities::{ALL, Mask};
use crate::sys;

pub fn drop_privileges(kept: Mask) -> Result<()> {
    nix::sys::prctl::set_no_new_privs().context("cannot set no_new_privs")?;
    match kept {
        0 => keep_none(),
        // Root regains all of them at each exec.
        ALL if nix::unistd::geteuid().is_root() => Ok(()),
        _ => keep(kept),
    }
    .context("cannot drop capabilities")
}

fn keep_none() -> Result<(), CapsError> {
    // This takes CAP_SETPCAP. Without it, no_new_privs still stops uid 0 from regaining anything at exec.
    sys::process::clear_bounding_set();
    [CapSet::Inheritable, CapSet::Permitted].into_iter().try_for_each(|set| caps::clear(None, set))
}

fn keep(mask: Mask) -> Result<(), CapsError> {
    let held = caps::read(None, CapSet::Permitted)?;
    let (kept, dropped): (CapsHashSet, CapsHashSet) = held.into_iter().partition(|it| mask & it.bitmask() != 0);
    // As above, no_new_privs does without this.
    let _ = dropped.into_iter().try_for_each(|capability| caps::drop(None, CapSet::Bounding, capability));
    for set in [CapSet::Inheritable, CapSet::Effective, CapSet::Permitted] {
        caps::set(None, set, &kept)?;
    }
    // Only the ambient ones outlast the exec of a user other than root.
    kept.into_iter().try_for_each(|capability| caps::raise(None, CapSet::Ambient, capability))
}
