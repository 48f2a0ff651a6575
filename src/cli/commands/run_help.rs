//! `gpurun run-help`.

use std::ffi::OsString;

use anyhow::Result;

use super::inspect;
use crate::request::settings::Settings;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Show this app's help instead of the image's
    #[arg(long, value_name = "NAME")]
    app: Option<String>,
    /// An image file, a directory or a URI
    image: OsString,
}

pub fn run(arguments: Arguments, settings: &Settings) -> Result<u8> {
    let mut metadata = inspect::read(&arguments.image, settings)?;
    let help = match &arguments.app {
        Some(name) => metadata.apps.remove(name).and_then(|app| app.helpfile),
        None => metadata.helpfile,
    };
    inspect::show(&format!("{}\n", help.as_deref().unwrap_or("No help sections were defined for this image")))?;
    Ok(0)
}
