//! The flags and variables of a build from a definition, checked before any of it runs.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::build_arguments::{self, Values};
use crate::report::Hint;
use crate::request::bind::Bind;
use crate::request::variables::{self, is_on};

#[derive(Debug, Default, clap::Args)]
#[group(id = "definition")]
#[command(about = None, long_about = None, next_help_heading = "Definition files")]
pub struct Arguments {
    /// Give {{ NAME }} this value
    #[arg(long, value_name = "NAME=VALUE")]
    pub(super) build_arg: Vec<String>,
    /// Read such values from a file, one on each line
    #[arg(long, value_name = "FILE")]
    pub(super) build_arg_file: Option<PathBuf>,
    /// Only warn about a value that the definition does not use
    #[arg(long)]
    pub(super) warn_unused_build_args: bool,
    /// Do not run %test
    #[arg(short = 'T', long)]
    notest: bool,
    /// Bind a host path while %post and %test run
    #[arg(short = 'B', long, value_name = "SOURCE[:TARGET[:ro]]")]
    bind: Vec<OsString>,
    /// The same in Docker's syntax
    #[arg(long, value_name = "SPEC")]
    mount: Vec<OsString>,
    /// Let %post and %test use NVIDIA GPUs
    #[arg(long, alias = "nvccli")]
    nv: bool,
    /// Let %post and %test use AMD GPUs
    #[arg(long)]
    rocm: bool,
    /// Let %test write to the image, and discard what it writes
    #[arg(long)]
    pub(super) writable_tmpfs: bool,
    /// Apply the definition to an existing sandbox, without its bootstrap
    #[arg(short, long)]
    pub(super) update: bool,
    /// Apply only these sections
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = ["all", "none", "pre", "setup", "files", "post", "environment", "runscript", "startscript", "test", "labels", "help"])]
    pub(super) section: Vec<String>,
    /// Keep the unfinished tree if the build fails
    #[arg(long)]
    pub(super) no_cleanup: bool,
    /// Accepted for Singularity's sake: a build always looks like root from inside
    #[arg(short, long, overrides_with = "fakeroot", aliases = ["userns", "ignore-subuid", "ignore-fakeroot-command", "ignore-userns"])]
    fakeroot: bool,
}

pub struct Request {
    pub(super) arguments: Arguments,
    pub(super) values: Values,
    pub(super) skips_test: bool,
    /// The launch flags that bring more of the host into `%post` and `%test`.
    pub(super) additions: Vec<OsString>,
    pub(super) binds: Vec<Bind>,
    /// `SOURCE_DATE_EPOCH`.
    pub(super) date: Option<Timestamp>,
}

impl Arguments {
    pub fn resolve(self) -> Result<Request> {
        let (mut additions, mut binds) = (Vec::new(), Vec::new());
        for (flag, is_given, variable) in [("--nv", self.nv, "NV"), ("--rocm", self.rocm, "ROCM")] {
            if is_on(is_given, variable)? {
                additions.push(flag.into());
            }
        }
        for list in self.bind.iter().cloned().chain(["BIND", "BINDPATH"].into_iter().filter_map(variables::value)) {
            binds.extend(Bind::parse_list(&list)?);
            additions.extend(["--bind".into(), list]);
        }
        for lines in self.mount.iter().cloned().chain(variables::value("MOUNT")) {
            binds.extend(Bind::parse_mounts(&lines)?);
            additions.extend(["--mount".into(), lines]);
        }
        let date = variables::unprefixed("SOURCE_DATE_EPOCH").filter(|text| !text.is_empty()).map(|text| {
            let time = text.to_str().and_then(|text| Timestamp::from_second(text.parse().ok()?).ok());
            time.context("SOURCE_DATE_EPOCH is not a number of seconds").hint("write it as `date +%s` does")
        });
        let (values, skips_test) = (build_arguments::given(&self)?, is_on(self.notest, "NOTEST")?);
        Ok(Request { arguments: self, values, skips_test, additions, binds, date: date.transpose()? })
    }
}
