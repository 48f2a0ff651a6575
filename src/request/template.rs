//! Text with `${NAME}` and `${NAME:-default}` in it, as hooks and the configuration write their paths.

use std::ffi::{OsStr, OsString};

use anyhow::{Result, anyhow};
use nix::unistd::{User, geteuid};

use super::settings::folders;
use crate::report;

#[derive(Clone, Debug)]
pub struct Template(Vec<Piece>);

#[derive(Clone, Debug)]
enum Piece {
    Text(String),
    Variable { name: String, default: Option<String> },
}

impl Template {
    pub fn parse(mut rest: &str) -> Result<Template, &'static str> {
        let mut pieces = Vec::new();
        while let Some((text, after)) = rest.split_once("${") {
            let (inner, after) = after.split_once('}').ok_or("a `${` has no `}`")?;
            let (name, default) = inner.split_once(":-").map_or((inner, None), |(name, default)| (name, Some(default)));
            pieces.push(Piece::Text(text.into()));
            pieces.push(Piece::Variable { name: name.into(), default: default.map(str::to_owned) });
            rest = after;
        }
        pieces.push(Piece::Text(rest.into()));
        Ok(Template(pieces))
    }

    /// Whether one of the characters stands outside the variables.
    pub fn has_any(&self, characters: &[char]) -> bool {
        self.0.iter().any(|piece| matches!(piece, Piece::Text(text) if text.contains(characters)))
    }

    /// `None` if a variable without a default is unset or empty. `quote` keeps a value from being read as syntax.
    pub fn fill(
        &self,
        look_up: impl Fn(&str) -> Option<OsString>,
        quote: impl Fn(&OsStr) -> Option<OsString>,
    ) -> Option<OsString> {
        let fill_piece = |piece: &Piece| match piece {
            Piece::Text(text) => Some(text.into()),
            Piece::Variable { name, default } => {
                quote(&look_up(name).filter(|value| !value.is_empty()).or(default.as_ref().map(OsString::from))?)
            }
        };
        self.0.iter().map(fill_piece).collect()
    }
}

/// A path of the configuration, or `None` where it does not apply, as one with `${SLURM_JOB_ID}` outside a job.
pub(super) fn expand_path(text: &str) -> Result<Option<String>> {
    expand(text, str::to_owned)
}

/// The items of a comma-separated list that apply.
pub(super) fn expand_paths(list: &str) -> Result<String> {
    expand_items(list, str::to_owned)
}

pub(super) fn expand_binds(list: &str) -> Result<String> {
    expand_items(list, |value| value.replace(',', r"\,").replace(':', r"\:"))
}

fn expand_items(list: &str, quote: fn(&str) -> String) -> Result<String> {
    let items = list.split(',').filter_map(|item| expand(item, quote).transpose());
    Ok(items.collect::<Result<Vec<_>>>()?.join(","))
}

fn expand(text: &str, quote: fn(&str) -> String) -> Result<Option<String>> {
    let template = Template::parse(text).map_err(|cause| anyhow!("{text}: {cause}"))?;
    let Some(filled) =
        template.fill(variable, |value| Some(value.to_str().map_or(value.into(), |it| quote(it).into())))
    else {
        report::debug(format_args!("the configuration's {text} is skipped: its variable is not set"));
        return Ok(None);
    };
    filled.into_string().map(Some).map_err(|_| anyhow!("{text}: its variable is not UTF-8 text"))
}

/// Nextflow starts the runtime with an empty environment, and its tasks must find the same folders.
fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty()).or_else(|| match name {
        "USER" => Some(User::from_uid(geteuid()).ok()??.name.into()),
        "HOME" => folders::home().map(OsString::from),
        _ => None,
    })
}
