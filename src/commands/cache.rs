//! `gpurun cache`.

use anyhow::Result;

use crate::request::settings::Settings;

#[derive(Debug, clap::Args)]
pub struct Arguments {}

pub fn run(_arguments: Arguments, _settings: &Settings) -> Result<u8> {
    anyhow::bail!("not built yet")
}
