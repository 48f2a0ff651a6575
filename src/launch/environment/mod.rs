//! Runs the image's environment scripts in the finished container, and finds the program to execute.

mod action;
mod program;
mod python;
mod scripts;

use anyhow::Result;

pub use self::program::{Command, Program};
use self::scripts::Ending;
use crate::plan::environment::Environment;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Call it in the start directory. An `exit` in a script, an unknown app or an action with nothing to run is an error
/// with a status of its own.
pub fn evaluate(environment: &Environment) -> Result<Command> {
    let app = environment.request.app.as_deref();
    action::require_app(app)?;
    let Ending { mut variables, replacement } = scripts::run(environment)?;
    environment.finish(&mut variables);
    if let Some(packages) = &environment.user_packages {
        let command = environment.action.command().first().map_or(&[][..], |name| name.as_encoded_bytes());
        python::separate(packages, command, &mut variables);
    }
    let arguments = match replacement {
        Some(arguments) => arguments,
        None => action::command(&environment.action, app, environment.request.expansion, &mut variables)?,
    };
    Ok(Command { arguments, variables })
}
