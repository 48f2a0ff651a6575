//! An environment to read a job from: this process's, or that of one of its ancestors.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use nix::unistd::Pid;

use crate::host::process;

#[derive(Clone, Debug, Default)]
pub struct Variables(BTreeMap<OsString, OsString>);

impl Variables {
    pub fn of_this_process() -> Variables {
        std::env::vars_os().collect()
    }

    /// The environment with which a process was started. Another user's cannot be read.
    pub fn of_process(pid: Pid) -> Option<Variables> {
        let block = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
        let pairs = block.split(|&byte| byte == 0).filter_map(|pair| {
            let equals = memchr::memchr(b'=', pair)?;
            Some((OsStr::from_bytes(&pair[..equals]), OsStr::from_bytes(&pair[equals + 1..])))
        });
        Some(pairs.collect())
    }

    /// The parent first, as far as they may be read.
    pub fn of_ancestors() -> impl Iterator<Item = (Pid, Variables)> {
        process::ancestors().map_while(|pid| Some((pid, Variables::of_process(pid)?)))
    }

    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.0.insert(name.into(), value.into());
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(OsStr::new(name));
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    /// A value that is text, and not empty.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.get(name)?.to_str().filter(|text| !text.is_empty())
    }

    pub fn number(&self, name: &str) -> Option<usize> {
        self.text(name)?.trim().parse().ok()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.0.iter()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().filter_map(|name| name.to_str())
    }
}

impl<Name: Into<OsString>, Value: Into<OsString>> FromIterator<(Name, Value)> for Variables {
    fn from_iter<Pairs: IntoIterator<Item = (Name, Value)>>(pairs: Pairs) -> Variables {
        Variables(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

#[cfg(test)]
impl Variables {
    /// From `A=1 B=2`, with `~` for a space in a value.
    pub fn from_words(words: &str) -> Variables {
        let pairs = words.split_whitespace().filter_map(|word| word.split_once('='));
        pairs.map(|(name, value)| (name, value.replace('~', " "))).collect()
    }
}
