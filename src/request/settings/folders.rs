//! The folders that variables name.

use std::path::PathBuf;

use nix::unistd::{User, geteuid};

use crate::request::variables;

/// `$HOME`, or else the account's home: Nextflow starts the runtime with an empty environment.
pub fn home() -> Option<PathBuf> {
    absolute_variable("HOME").or_else(|| Some(User::from_uid(geteuid()).ok()??.dir))
}

pub fn absolute_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute())
}

/// The folder in which the user wants caches.
pub fn cache_home() -> Option<PathBuf> {
    match variables::value("CACHEDIR") {
        Some(chosen) => std::path::absolute(chosen).ok(),
        None => absolute_variable("XDG_CACHE_HOME").or_else(|| Some(home()?.join(".cache"))),
    }
}

/// The user's own configuration and logins.
pub fn configuration() -> Option<PathBuf> {
    Some(absolute_variable("XDG_CONFIG_HOME").or_else(|| Some(home()?.join(".config")))?.join("gpurun"))
}
