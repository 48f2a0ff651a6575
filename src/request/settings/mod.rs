//! The site's and the user's configuration.

pub mod folders;
pub mod gpu;
pub mod registries_conf;
pub mod registry;
mod singularity_conf;
pub mod speed;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::FetchRequest;
use super::bind::Bind;
use crate::format::text;
use crate::report::{Message, message};

const VERSION: i64 = 1;

/// The user's file laid over the site's, key by key. `binds` and `options` add up.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    version: Option<i64>,
    /// Binds for every launch, written as for `--bind`.
    binds: Vec<String>,
    /// Flags for every launch. The command line and the variables beat them.
    pub options: Vec<String>,
    /// The `apptainer.conf` to take `bind path` lines from, in place of the usual ones. Empty means none.
    singularity_conf: Option<PathBuf>,
    pub gpu: gpu::GpuSettings,
    pub hooks: gpu::HookSettings,
    pub registry: registry::RegistrySettings,
    pub speed: speed::SpeedSettings,
    /// The site's configuration folder, then the user's. They need not exist.
    #[serde(skip)]
    pub folders: Vec<PathBuf>,
    /// The files that were read.
    #[serde(skip)]
    pub files: Vec<PathBuf>,
    /// For `doctor`, which runs with the defaults and says why.
    #[serde(skip)]
    pub failure: Option<Message>,
    /// The configured binds, each with the file that asks for it.
    #[serde(skip)]
    pub default_binds: Vec<(Bind, PathBuf)>,
}

impl Settings {
    /// The settings for one launch: `--disable-cache` also keeps the server from learning.
    pub fn for_launch(&self, fetch: &FetchRequest) -> Settings {
        let mut settings = self.clone();
        if fetch.disable_cache {
            settings.speed.stop_learning();
        }
        settings
    }

    pub fn after_failure(error: &anyhow::Error) -> Settings {
        let speed = speed::SpeedSettings::default().with_variables().unwrap_or_default();
        Settings { folders: configuration_folders(), failure: Some(error.into()), speed, ..Settings::default() }
    }

    /// `chosen` is `--config`: a `.toml` file in place of the site's, or else an `apptainer.conf`.
    pub fn load(chosen: Option<PathBuf>) -> Result<Settings> {
        let folders = configuration_folders();
        let (chosen_toml, chosen_conf) = match chosen {
            Some(file) if file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")) => {
                (Some(file), None)
            }
            other => (None, other),
        };
        let usual = folders.iter().skip(chosen_toml.iter().len()).map(|folder| folder.join("config.toml"));
        let mut files: Vec<PathBuf> = chosen_toml.into_iter().chain(usual.filter(|file| file.exists())).collect();

        let mut merged = toml::Table::new();
        let (mut default_binds, mut options) = (Vec::new(), Vec::new());
        for file in &files {
            let (table, alone) = parse(&text::read(file)?).with_context(|| format!("in {}", file.display()))?;
            for list in &alone.binds {
                let binds = Bind::parse_list(list.as_ref()).with_context(|| format!("in {}", file.display()))?;
                default_binds.extend(binds.into_iter().map(|bind| (bind, file.clone())));
            }
            options.extend(alone.options);
            lay_over(&mut merged, table);
        }
        let settings = if merged.is_empty() { Ok(Settings::default()) } else { merged.try_into() };
        let settings = settings.context("the site's and the user's configuration disagree")?;

        if let Some(file) = singularity_conf::find(chosen_conf.or(settings.singularity_conf.clone())) {
            let inherited = singularity_conf::read_binds(&file)?.into_iter().map(|bind| (bind, file.clone()));
            default_binds.splice(0..0, inherited);
            files.push(file);
        }
        LazyLock::force(&folders::CHOSEN_CACHE);
        let speed = settings.speed.with_variables()?;
        Ok(Settings { folders, files, default_binds, options, speed, ..settings })
    }
}

fn configuration_folders() -> Vec<PathBuf> {
    let site = std::env::var_os("GPURUN_CONFDIR").filter(|folder| !folder.is_empty());
    let site = site.map_or_else(|| Path::new("/etc/gpurun").to_owned(), PathBuf::from);
    [site].into_iter().chain(folders::configuration()).collect()
}

/// Each file is checked alone, since only then does a mistake have a line.
fn parse(text: &str) -> Result<(toml::Table, Settings)> {
    let explain = |(line, cause): (usize, Message)| message!("line {line}").because(cause);
    let table: toml::Table = text::parse_toml(text).map_err(explain)?;
    let version = table.get("version").and_then(toml::Value::as_integer).unwrap_or(VERSION);
    ensure!(version == VERSION, message!("this gpurun reads version {VERSION}, not {version}").hint("upgrade gpurun"));
    Ok((table, text::parse_toml(text).map_err(explain)?))
}

fn lay_over(lower: &mut toml::Table, upper: toml::Table) {
    for (key, value) in upper {
        match (lower.get_mut(&key), value) {
            (Some(toml::Value::Table(lower)), toml::Value::Table(upper)) => lay_over(lower, upper),
            (_, value) => drop(lower.insert(key, value)),
        }
    }
}
