//! How to fetch an image.

use std::path::PathBuf;

/// How to reach registries. These are the flags alone: `store` reads their variables.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Registries")]
pub struct FetchRequest {
    /// Use plain HTTP for the registry
    #[arg(long, alias = "nohttps")]
    pub no_https: bool,
    /// Neither read nor fill the image cache
    #[arg(long)]
    pub disable_cache: bool,
    /// Take this architecture from a multi-platform image
    #[arg(long, value_name = "ARCH")]
    pub arch: Option<String>,
    /// Read registry credentials from this Docker-style file
    #[arg(long, value_name = "FILE")]
    pub authfile: Option<PathBuf>,
    /// Ask for the registry's user name and password
    #[arg(long)]
    pub docker_login: bool,
    /// User name for the registry
    #[arg(long, value_name = "NAME")]
    pub docker_username: Option<String>,
    /// Password for the registry
    #[arg(long, value_name = "PASSWORD")]
    pub docker_password: Option<String>,
    /// Put temporary files here
    #[arg(long, value_name = "DIR")]
    pub tmpdir: Option<PathBuf>,
}
