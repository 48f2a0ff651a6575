//! Everything that changes the node or the process: opens the images, takes GPUs, applies a plan and becomes the command.
//!
//! The process must keep to one thread: the kernel refuses `unshare` and `setns` of a user namespace otherwise.

mod capabilities;
mod environment;
mod fakeroot;
pub mod gpus;
pub mod image_name;
pub mod images;
mod in_memory;
mod init;
pub mod instance;
mod mounts;
mod namespace;
mod overlay;
mod ranks;
mod staging;
mod supervisor;
mod targets;
mod volumes;
mod warmup;

use std::convert::Infallible;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::stat::{Mode, umask};

use self::gpus::Claims;
use self::instance::Background;
use self::ranks::Role;
use self::volumes::Volumes;
use crate::plan::{Plan, StartDirectory};
use crate::report::{self, message};
use crate::request::settings::Settings;
use crate::serve::{Cpu, Reader};

/// What the launcher holds from the stages before the plan.
pub struct Held {
    /// The reader that planning used for the root, if the server can go on with it.
    pub reader: Option<Reader>,
    pub claims: Claims,
}

/// Returns only if the launch fails. With `background`, the container is an instance.
pub fn run(plan: &Plan, held: Held, settings: &Settings, mut background: Option<Background>) -> Result<Infallible> {
    let mut volumes = Volumes::prepare(plan, held.reader, settings)?;
    for (folder, mode) in &plan.folders {
        let created = std::fs::DirBuilder::new().recursive(true).mode(*mode).create(folder);
        created.with_context(|| format!("bad --workdir: cannot create {}", folder.display()))?;
    }
    let callers_umask = umask(Mode::from_bits_truncate(0o022));

    let role = ranks::meet(plan, volumes.key())?;
    let is_shut_out = role.is_none();
    let (servers_cpu, server) = volumes.mount(role.unwrap_or(Role::Alone), settings)?.unzip();
    namespace::isolate(&plan.isolation)?;
    volumes.assemble_root(plan)?;

    let mut writers = std::mem::take(&mut volumes.writers);
    if let Some(background) = &mut background {
        background.start_closer(std::mem::take(&mut writers))?;
    }
    // The fork comes before the mounts, since only a process inside a pid namespace can mount its /proc.
    if plan.isolation.pid {
        namespace::unshare_pids()?;
    }
    let init = match background {
        Some(background) => Some(background.fork()?),
        None if plan.isolation.pid => supervisor::fork(plan.isolation.has_init, writers)?,
        None if !writers.is_empty() => supervisor::fork(true, writers)?,
        None => None,
    };
    if let Some(group) = plan.ranks.group
        && plan.isolation.pid
    {
        ranks::spread_pids(group.rank);
    }
    let pin = servers_cpu.and_then(Cpu::pin);
    mounts::apply(plan, &volumes)?;
    drop(volumes);
    staging::enter_container()?;
    capabilities::drop_privileges(plan.isolation.kept_capabilities())?;
    if plan.isolation.is_fakeroot {
        fakeroot::imitate(plan.isolation.kept_capabilities());
    }
    enter_start_directory(&plan.start)?;
    drop(pin);
    if !plan.isolation.resets_umask {
        umask(callers_umask);
    }
    if let Some(init) = init {
        init.fork_command()?;
    }

    let mut command = environment::evaluate(&plan.environment)?;
    if plan.isolation.is_fakeroot {
        command.set_defaults(fakeroot::variables());
    }
    if is_shut_out {
        command.set_defaults(crate::plan::ranks::no_single_copy());
    }
    let pin = servers_cpu.and_then(Cpu::pin);
    let program = command.find()?;
    if let Some(pin) = &pin {
        let bulk = warmup::program(&program);
        let request = || bulk.iter().for_each(warmup::Opened::request);
        // A pid means nothing in another namespace.
        match server.filter(|_| !plan.isolation.pid) {
            Some(server) => pin.beside(server, request),
            None => request(),
        }
    }
    drop(pin);
    for claim in &held.claims {
        fcntl(claim, FcntlArg::F_SETFD(FdFlag::empty()))?;
    }
    Err(program.exec())
}

fn enter_start_directory(start: &StartDirectory) -> Result<()> {
    let enter = |path: &Path| std::env::set_current_dir(path);
    match start {
        StartDirectory::Chosen(chosen) => enter(chosen).map_err(|error| {
            message!("cannot start in {}", chosen.display())
                .because(error)
                .hint("--cwd takes a directory inside the container; bind it first")
                .into()
        }),
        StartDirectory::Usual { wanted, .. } if wanted.iter().any(|path| enter(path).is_ok()) => Ok(()),
        StartDirectory::Usual { wanted, home } => {
            let chosen = if enter(home).is_ok() { home } else { Path::new("/") };
            let missed = wanted.first().map_or("the current directory".into(), |path| path.display().to_string());
            report::warning(format_args!(
                "{missed} is not in the container, so the command starts in {}",
                chosen.display()
            ));
            Ok(enter(chosen)?)
        }
    }
}
