//! `gpurun generate`: the man pages and shell completions that `make man` and `make install` need.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap_complete::Shell;

use crate::request::settings::Settings;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    product: Product,
}

#[derive(Debug, clap::Subcommand)]
enum Product {
    /// Write a man page for each command into a folder
    Man { folder: PathBuf },
    /// Print a shell's completion script
    Completions { shell: Shell },
}

pub fn run(arguments: Arguments, _settings: &Settings) -> Result<u8> {
    let mut definition = crate::cli::definition();
    match arguments.product {
        Product::Man { folder } => std::fs::create_dir_all(&folder)
            .and_then(|()| clap_mangen::generate_to(definition, &folder))
            .with_context(|| format!("cannot write the man pages into {}", folder.display()))?,
        Product::Completions { shell } => {
            // clap_complete panics when a write fails.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut definition, "gpurun", &mut script);
            std::io::stdout().write_all(&script).context("cannot write the completion script")?;
        }
    }
    Ok(0)
}
