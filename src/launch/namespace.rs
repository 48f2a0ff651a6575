//! Creates namespaces, and gives up the capabilities that come with them.

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::sethostname;

use crate::host::namespaces::explain;
use crate::plan::Plan;
use crate::report::message;
use crate::request::launch::Isolation;
use crate::sys;

pub fn enter_user(plan: &Plan) -> Result<()> {
    if plan.has_user_namespace {
        sys::namespace::enter_user(plan.isolation.is_fakeroot).map_err(explain)?;
    }
    Ok(())
}

pub fn unshare_mounts() -> Result<()> {
    unshare_one(CloneFlags::CLONE_NEWNS, "mnt")
}

/// The next child becomes process 1 of the new namespace.
pub fn unshare_pids() -> Result<()> {
    unshare_one(CloneFlags::CLONE_NEWPID, "pid")
}

pub fn isolate(isolation: &Isolation) -> Result<()> {
    if isolation.ipc {
        unshare_one(CloneFlags::CLONE_NEWIPC, "ipc")?;
    }
    if isolation.uts {
        unshare_one(CloneFlags::CLONE_NEWUTS, "uts")?;
    }
    if let Some(name) = &isolation.hostname {
        sethostname(name).context("cannot set the host name")?;
    }
    if isolation.network {
        unshare_one(CloneFlags::CLONE_NEWNET, "net")?;
        sys::socket::bring_loopback_up().context("cannot start the loopback interface")?;
    }
    Ok(())
}

fn unshare_one(flag: CloneFlags, kind: &str) -> Result<()> {
    unshare(flag).map_err(|errno| match errno {
        Errno::ENOSPC => message!("cannot create a {kind} namespace: this node allows no more of them")
            .hint(format!("ask an administrator to raise the sysctl user.max_{kind}_namespaces"))
            .into(),
        Errno::EPERM | Errno::EACCES => explain(errno),
        _ => anyhow!("cannot create a {kind} namespace: {}", errno.desc()),
    })
}
