//! Finds an image's credentials in a login file of Docker's or Podman's, or with the helper that it names.
//!
//! The `docker_credential` crate knows no groups, and takes an empty secret for a secret.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use serde::Deserialize;

use super::{DOCKER_HUB_KEY, Secret};
use crate::format::go_json;
use crate::pull::reference::{DOCKER_HUB, registry_name};

/// A helper gives this as the user's name when the secret is an identity token.
const TOKEN_USER: &str = "<token>";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LoginFile {
    auths: BTreeMap<String, Entry>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

impl LoginFile {
    pub fn secret(&self, registry: &str, repository: &str) -> Result<Option<Secret>> {
        let helper = self.cred_helpers.iter().find(|(key, _)| scope(key).as_deref() == Some(registry));
        if let Some((_, helper)) = helper.filter(|(_, helper)| !helper.is_empty()) {
            return ask_helper(helper, registry);
        }
        // The longest of the groups that hold the image counts, and of two keys for one the plainer.
        let image = format!("{registry}/{repository}/");
        let scoped = self.auths.iter().filter_map(|(key, entry)| Some((scope(key)?, key, entry)));
        let mut covering: Vec<_> = scoped.filter(|(scope, ..)| image.starts_with(&format!("{scope}/"))).collect();
        covering.sort_by_key(|(scope, key, _)| (std::cmp::Reverse(scope.len()), scope != *key));
        for (.., entry) in covering {
            if let Some(secret) = entry.secret()? {
                return Ok(Some(secret));
            }
        }
        // An empty helper's name keeps a registry out of the store.
        if self.creds_store.is_empty() || helper.is_some() { Ok(None) } else { ask_helper(&self.creds_store, registry) }
    }
}

/// What a key of a login file is for: `HOST`, or Podman's `HOST/GROUP`. Docker also writes a host as its API's address.
pub fn scope(key: &str) -> Option<String> {
    let host = registry_name(key).ok()?;
    match key.split_once('/').map(|(_, path)| path.trim_matches('/')) {
        Some(group) if !key.contains("://") && !["", "v1", "v2"].contains(&group) => Some(format!("{host}/{group}")),
        _ => Some(host),
    }
}

impl Entry {
    fn secret(&self) -> Result<Option<Secret>> {
        if !self.identitytoken.is_empty() {
            return Ok(Some(Secret::IdentityToken(self.identitytoken.clone())));
        }
        let pair = BASE64_STANDARD_NO_PAD.decode(self.auth.replace(['\r', '\n', '='], "")).ok();
        let pair =
            pair.and_then(|pair| String::from_utf8(pair).ok()).ok_or_else(|| anyhow!("its entry is malformed"))?;
        let (user, password) = match pair.split_once(':') {
            Some((user, password)) => (user, password.trim_matches('\0')),
            None if pair.is_empty() => (&*self.username, &*self.password),
            None => bail!("its entry is malformed"),
        };
        Ok(password_of(user, password))
    }
}

fn password_of(user: &str, password: &str) -> Option<Secret> {
    (!user.is_empty() || !password.is_empty())
        .then(|| Secret::Password { user: user.into(), password: password.into() })
}

/// A helper that has nothing says so, prints nothing, or gives empty fields.
pub fn ask_helper(helper: &str, registry: &str) -> Result<Option<Secret>> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Answer {
        username: String,
        secret: String,
    }
    let program = format!("docker-credential-{helper}");
    for key in if registry == DOCKER_HUB { vec![DOCKER_HUB_KEY, DOCKER_HUB, "index.docker.io"] } else { vec![registry] }
    {
        let started = Command::new(&program)
            .arg("get")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn();
        let Ok(mut child) = started else { bail!("its helper {program} is not on PATH") };
        let _ = child.stdin.take().map(|mut input| input.write_all(key.as_bytes()));
        let output = child.wait_with_output()?;
        let text = output.stdout.trim_ascii();
        if text.starts_with(b"credentials not found") || text.is_empty() && output.status.success() {
            continue;
        } else if !output.status.success() {
            bail!("its helper {program} fails");
        }
        let Ok(Answer { username, secret }) = go_json::parse(text) else { bail!("its helper's answer is malformed") };
        if !secret.is_empty() {
            return Ok(if username == TOKEN_USER {
                Some(Secret::IdentityToken(secret))
            } else {
                password_of(&username, &secret)
            });
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_longest_key_that_holds_the_image_counts_and_no_other_groups() {
        let entry = |user: &str| json!({"auth": super::super::encode(user, "password")});
        let file = json!({"Auths": {
            "a.example": entry("host"),
            "https://a.example/v1/": entry("address"),
            "a.example/team": entry("team"),
            "a.example/team/app": entry("app"),
            "a.example/empty": {"auth": "Og==", "identitytoken": ""},
            "a.example/none": null,
            "b.example/team": entry("b"),
            "https://c.example:5000/v2/": {"username": "plain", "password": "p", "identitytoken": null},
            "https://index.docker.io/v1/": entry("hub"),
            "docker.io/me": {"identitytoken": "token"},
        }, "credHelpers": null});
        let file: LoginFile = go_json::parse(file.to_string().as_bytes()).unwrap();
        let cases = [
            ("a.example", "other", Some("host")),
            ("a.example", "team/other", Some("team")),
            ("a.example", "team/app", Some("app")),
            ("a.example", "team/application", Some("team")),
            ("a.example", "teams/app", Some("host")),
            ("a.example", "empty/app", Some("host")),
            ("a.example", "none/app", Some("host")),
            ("a.example:5000", "team/app", None),
            ("a.example.org", "team/app", None),
            ("b.example", "other/app", None),
            ("c.example:5000", "app", Some("plain")),
            ("docker.io", "library/app", Some("hub")),
            ("docker.io", "me/app", Some("token")),
        ];
        for (registry, repository, expected) in cases {
            let found = file.secret(registry, repository).unwrap().map(|secret| match secret {
                Secret::Password { user: text, .. } | Secret::IdentityToken(text) => text,
            });
            assert_eq!(found.as_deref(), expected, "{registry}/{repository}");
        }
    }
}
