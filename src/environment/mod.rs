//! Builds the command's environment in Singularity's order, and finds the program to execute.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;

use crate::request::{Action, EnvironmentRequest};

/// What the driver, the scheduler and the hooks ask of the environment. The user's explicit overrides beat all of it.
#[derive(Clone, Debug, Default)]
pub struct HostVariables {
    /// These end with exactly this value (`None`: unset), whatever the image's scripts or `--cleanenv` do.
    pub pinned: Vec<(OsString, Option<OsString>)>,
    /// These are set only if neither the host nor the image sets them.
    pub defaults: Vec<(OsString, OsString)>,
    /// Host variables that survive `--cleanenv`: exact names, or prefixes that end in `*`.
    pub kept: Vec<String>,
    /// `/.singularity.d/libs` holds host libraries, and goes first in `LD_LIBRARY_PATH`.
    pub has_libraries: bool,
    /// Directories added to the end of `PATH`.
    pub path: Vec<PathBuf>,
}

/// What the runtime tells the container about itself.
#[derive(Clone, Debug)]
pub struct Container {
    pub image: PathBuf,
    pub home: PathBuf,
    /// The targets of the user's binds.
    pub binds: Vec<PathBuf>,
    pub instance: Option<String>,
    pub host: HostVariables,
}

/// All that is known before the image's scripts have run.
pub struct Recipe {
    action: Action,
}

/// What to pass to `execve`.
pub struct Program {
    pub path: PathBuf,
    pub arguments: Vec<OsString>,
    pub variables: Vec<(OsString, OsString)>,
}

impl Recipe {
    /// Runs on the host: reads this process's variables and the `--env-file`s.
    pub fn collect(_request: &EnvironmentRequest, action: &Action, _container: Container) -> Result<Recipe> {
        Ok(Recipe { action: action.clone() })
    }

    /// Lines for `--dry-run`: each variable that gpurun sets, and why.
    pub fn explain(&self) -> Vec<String> {
        Vec::new()
    }

    /// Runs inside the finished container, in its start directory: sources the image's scripts and finds the program.
    /// An `exit` in a script, an unknown app or an action with nothing to run is a `message::Exit`.
    pub fn evaluate(self) -> Result<Program> {
        let Action::Exec(arguments) = self.action else { anyhow::bail!("cannot run scripts yet") };
        Ok(Program { path: arguments[0].clone().into(), arguments, variables: std::env::vars_os().collect() })
    }
}

impl Program {
    /// Replaces this process, and returns only the reason why it could not.
    pub fn exec(self) -> anyhow::Error {
        use std::os::unix::process::CommandExt;
        std::process::Command::new(self.path).args(&self.arguments[1..]).exec().into()
    }
}
