//! The value of each launch flag: from the command line, else its variable, else the configured defaults.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, bail};

use super::flags::{self, Flag, Support, Takes};
use super::variables;
use crate::report::{self, message};

/// Values by flag name. A switch holds `true` or `false`.
pub type Given = BTreeMap<&'static str, Vec<OsString>>;

/// Where a value came from, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    Configuration,
    Variable,
    CommandLine,
}

pub struct Options(BTreeMap<&'static str, (Origin, Vec<OsString>)>);

impl Options {
    /// Merges the three origins, and deals with the flags that gpurun refuses or ignores.
    pub fn merge(mut typed: Given, mut configured: Given) -> Result<Options> {
        // Most launches have no such variable, and a search for each name under each prefix would take longer.
        let has_variables = variables::any_is_set();
        let mut merged = BTreeMap::new();
        let mut limits = Vec::new();
        for flag in flags::all() {
            let (names, values) = if has_variables { read_variables(flag)? } else { Default::default() };
            let mut origins = [
                (Origin::CommandLine, typed.remove(flag.name).unwrap_or_default()),
                (Origin::Variable, values),
                (Origin::Configuration, configured.remove(flag.name).unwrap_or_default()),
            ]
            .into_iter()
            .filter(|(_, values)| !values.is_empty());
            let Some((origin, mut values)) = origins.next() else { continue };
            if matches!(flag.takes, Takes::Sum(_)) {
                values.extend(origins.flat_map(|(_, values)| values));
            }
            let is_used = flag.takes != Takes::Nothing || values.last().is_some_and(|value| value == "true");
            let spelling = if origin == Origin::Variable { names.join(", ") } else { format!("--{}", flag.name) };
            match flag.support {
                Support::Refused(why, hint) if is_used => {
                    bail!(message!("{spelling} is not supported: {why}").hint(hint))
                }
                Support::Limit if is_used && !limits.contains(&spelling) => limits.push(spelling),
                _ => {}
            }
            merged.insert(flag.name, (origin, values));
        }
        if !limits.is_empty() {
            report::warning(format_args!("no limit is applied for {}: ask the scheduler for it", limits.join(", ")));
        }
        Ok(Options(merged))
    }

    pub fn values(&self, name: &str) -> &[OsString] {
        debug_assert!(flags::all().any(|flag| flag.name == name), "--{name} is not in the table");
        self.0.get(name).map_or(&[], |(_, values)| values)
    }

    /// The items of a flag that repeats and also takes comma lists.
    pub fn items<'a, Item: From<&'a OsStr>>(&'a self, name: &str) -> Vec<Item> {
        let items = self.values(name).iter().flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
        items.filter(|item| !item.is_empty()).map(|item| OsStr::from_bytes(item).into()).collect()
    }

    pub fn words(&self, name: &str) -> Vec<String> {
        self.items::<&OsStr>(name).iter().map(|item| item.to_string_lossy().trim().to_owned()).collect()
    }

    /// An empty value counts as none, since scripts pass unset variables that way.
    pub fn value(&self, name: &str) -> Option<&OsStr> {
        self.values(name).last().map(OsString::as_os_str).filter(|value| !value.is_empty())
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.value(name).map(|value| value.to_string_lossy().into_owned())
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.value(name).is_some_and(|value| value == "true")
    }

    /// The choice between a switch and its opposite. The stronger origin wins, and `off` wins a tie.
    pub fn choice(&self, on: &str, off: &str) -> Option<bool> {
        let for_on = self.0.get(on).map(|(origin, _)| (*origin, self.is_on(on)));
        let for_off = self.0.get(off).filter(|_| self.is_on(off)).map(|(origin, _)| (*origin, false));
        for_on.into_iter().chain(for_off).max_by_key(|(origin, _)| *origin).map(|(_, is_on)| is_on)
    }
}

/// The names and values of the flag's variables that are set.
fn read_variables(flag: &Flag) -> Result<(Vec<String>, Vec<OsString>)> {
    let (mut names, mut values) = (Vec::new(), Vec::new());
    for name in flag.variables {
        let Some((variable, value)) = variables::find(name) else { continue };
        values.push(match (flag.takes, flag.support) {
            (Takes::Nothing, Support::Works(_)) => variables::switch(name)?.unwrap_or_default().to_string().into(),
            // The variable of --passphrase holds the passphrase.
            (Takes::Nothing, _) => value.to_str().and_then(variables::parse_switch).unwrap_or(true).to_string().into(),
            _ => value,
        });
        names.push(variable);
        if !matches!(flag.takes, Takes::Sum(_)) {
            break;
        }
    }
    Ok((names, values))
}
