//! `gpurun overlay`.

use std::path::PathBuf;

use anyhow::Result;

use crate::build::overlay::{MIN_MEBIBYTES, NewOverlay};
use crate::request::settings::Settings;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Create an empty ext3 overlay, or add one to a SIF
    Create {
        /// Size in MiB
        #[arg(short, long, value_name = "MIB", default_value_t = MIN_MEBIBYTES)]
        size: u64,
        /// Take disk space only as it is used
        #[arg(short = 'S', long)]
        sparse: bool,
        /// Make it for use with --fakeroot
        #[arg(short, long)]
        fakeroot: bool,
        /// Create this directory in the overlay
        #[arg(long, value_name = "DIR", value_delimiter = ',')]
        create_dir: Vec<PathBuf>,
        /// A new file, or an existing SIF
        file: PathBuf,
    },
}

pub fn run(arguments: Arguments, _settings: &Settings) -> Result<u8> {
    let Action::Create { size, sparse, fakeroot, create_dir, file } = arguments.action;
    NewOverlay { mebibytes: size, is_sparse: sparse, is_for_fakeroot: fakeroot, directories: create_dir }
        .create(&file)?;
    Ok(0)
}
