//! `registries.conf`, in which a site tells Podman, skopeo and Apptainer where images really come from.
//!
//! Its short names and search list are not read: as for skopeo and Apptainer, `docker://NAME` is Docker Hub's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::folders;
use crate::format::{go_json, text};
use crate::report::message;
use crate::request::variables;

const SYSTEM_FOLDER: &str = "/etc/containers";
const FILE: &str = "registries.conf";
const DROP_INS: &str = "registries.conf.d";
/// In the list of helpers it stands for the login files.
const LOGIN_FILES: &str = "containers-auth.json";

#[derive(Debug, Default)]
pub struct RegistriesConf {
    /// By prefix.
    tables: BTreeMap<String, Table>,
    pub credential_helpers: Vec<String>,
}

/// One place to ask for an image.
#[derive(Debug, PartialEq, Eq)]
pub struct Location {
    /// The image's whole name there.
    pub name: String,
    pub is_mirror: bool,
    /// It may speak plain HTTP, or show any certificate.
    pub is_insecure: bool,
    /// The file that forbids it.
    pub blocked_by: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Document {
    registry: Vec<Table>,
    credential_helpers: Option<Vec<String>>,
    registries: FirstFormat,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Table {
    prefix: String,
    location: String,
    insecure: bool,
    blocked: bool,
    mirror_by_digest_only: bool,
    mirror: Vec<Mirror>,
    #[serde(skip)]
    file: PathBuf,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Mirror {
    location: String,
    insecure: bool,
    pull_from_mirror: String,
}

/// `[registries.insecure]` and `[registries.block]`, as on RHEL 7 and early RHEL 8.
#[derive(Default, Deserialize)]
#[serde(default)]
struct FirstFormat {
    insecure: Hosts,
    block: Hosts,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Hosts {
    registries: Vec<String>,
}

impl RegistriesConf {
    pub fn load() -> Result<RegistriesConf> {
        let chosen = variables::unprefixed("CONTAINERS_REGISTRIES_CONF").filter(|file| !file.is_empty());
        let user = folders::home().map(|home| home.join(".config/containers"));
        let mut conf = RegistriesConf::default();
        for file in files(chosen.map(PathBuf::from), SYSTEM_FOLDER.as_ref(), user.as_deref()) {
            conf.add(&text::read(&file)?, &file).with_context(|| format!("in {}", file.display()))?;
        }
        Ok(conf)
    }

    /// A later file's table replaces the one with its prefix. Within one file the first counts.
    fn add(&mut self, text: &str, file: &Path) -> Result<()> {
        let table: toml::Table =
            text::parse_toml(text).map_err(|(line, cause)| message!("line {line}").because(cause))?;
        // Go's reader of TOML is as lenient about a key's case as its reader of JSON.
        let Document { registry, credential_helpers, registries } = go_json::parse(&serde_json::to_vec(&table)?)?;
        let (insecure, blocked) = (&registries.insecure.registries, &registries.block.registries);
        let listed = insecure.iter().chain(blocked).map(|host| Table {
            location: host.clone(),
            insecure: insecure.contains(host),
            blocked: blocked.contains(host),
            ..Table::default()
        });
        for table in registry.into_iter().chain(listed).rev() {
            let table = table.checked()?;
            self.tables.insert(table.prefix.clone(), Table { file: file.to_owned(), ..table });
        }
        if let Some(helpers) = credential_helpers {
            self.credential_helpers = helpers.into_iter().filter(|helper| helper != LOGIN_FILES).collect();
        }
        Ok(())
    }

    /// The mirrors in their order, and then the registry. `name` is a host, or a whole reference.
    pub fn locations(&self, name: &str) -> Vec<Location> {
        let Some((table, rest)) = self.table_for(name) else {
            return vec![Location { name: name.into(), is_mirror: false, is_insecure: false, blocked_by: None }];
        };
        let place = |location: &str, is_mirror: bool, is_insecure: bool| {
            let name = if location.is_empty() { name.to_owned() } else { format!("{location}{rest}") };
            // The mirrors of a blocked registry stay open, which is how a site allows them alone.
            let tables = [(!is_mirror).then_some(table), self.table_for(&name).map(|(table, _)| table)];
            let blocked_by = tables.into_iter().flatten().find(|table| table.blocked).map(|table| table.file.clone());
            Location { name, is_mirror, is_insecure, blocked_by }
        };
        let is_by_digest = name.contains('@');
        let mirrors = table.mirror.iter().filter(|mirror| match mirror.pull_from_mirror.as_str() {
            "digest-only" => is_by_digest,
            "tag-only" => !is_by_digest,
            _ => is_by_digest || !table.mirror_by_digest_only,
        });
        let mirrors = mirrors.map(|mirror| place(&mirror.location, true, mirror.insecure));
        mirrors.chain([place(&table.location, false, table.insecure)]).collect()
    }

    /// The one with the longest prefix, and what follows that in `name`.
    fn table_for<'a>(&self, name: &'a str) -> Option<(&Table, &'a str)> {
        let matching = self.tables.values().filter_map(|table| Some((table, after_prefix(name, &table.prefix)?)));
        matching.max_by_key(|(table, _)| table.prefix.len())
    }
}

impl Table {
    fn checked(mut self) -> Result<Table> {
        let mirrors = self.mirror.iter_mut().map(|mirror| &mut mirror.location);
        for location in [&mut self.prefix, &mut self.location].into_iter().chain(mirrors) {
            ensure!(!location.contains('@') || location.contains("@sha"), "a location cannot hold credentials");
            ensure!(!location.contains("://"), "write {location:?} without its scheme");
            location.truncate(location.trim_end_matches('/').len());
        }
        if self.prefix.is_empty() {
            self.prefix.clone_from(&self.location);
        }
        ensure!(!self.prefix.is_empty(), "a [[registry]] has neither a prefix nor a location");
        let prefix = &self.prefix;
        ensure!(!(prefix.starts_with("*.") && prefix.contains(['/', ':', '@'])), "{prefix:?} must end with its domain");
        for Mirror { location, pull_from_mirror: choice, .. } in &self.mirror {
            ensure!(!location.is_empty(), "a mirror of {prefix} has no location");
            if !["", "all", "digest-only", "tag-only"].contains(&choice.as_str()) {
                bail!("pull-from-mirror is all, digest-only or tag-only, not {choice:?}");
            }
        }
        Ok(self)
    }
}

fn after_prefix<'a>(name: &'a str, prefix: &str) -> Option<&'a str> {
    if let Some(domain) = prefix.strip_prefix('*').filter(|domain| domain.starts_with('.')) {
        let (authority, rest) = name.split_at(name.find('/').unwrap_or(name.len()));
        return authority.split(':').next()?.ends_with(domain).then_some(rest);
    }
    // After a host, a colon starts a port, and that is another registry.
    let separators: &[char] = if prefix.contains('/') { &['/', ':', '@'] } else { &['/'] };
    name.strip_prefix(prefix).filter(|rest| rest.is_empty() || rest.starts_with(separators))
}

/// A user's own file takes the place of the system's file and of its drop-ins.
fn files(chosen: Option<PathBuf>, system: &Path, user: Option<&Path>) -> Vec<PathBuf> {
    let own = user.map(|folder| folder.join(FILE)).filter(|file| chosen.is_none() && file.exists());
    let folders = [own.is_none().then_some(system), user].into_iter().flatten();
    let mut files = Vec::from_iter(chosen.or(own).or_else(|| Some(system.join(FILE)).filter(|file| file.exists())));
    for folder in folders {
        let entries = folder.join(DROP_INS).read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let mut drop_ins: Vec<_> =
            entries.filter(|it| it.extension() == Some("conf".as_ref()) && it.is_file()).collect();
        drop_ins.sort();
        files.extend(drop_ins);
    }
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(texts: &[&str]) -> Result<RegistriesConf> {
        let mut conf = RegistriesConf::default();
        texts.iter().try_for_each(|text| conf.add(text, "file".as_ref())).map(|()| conf)
    }

    /// `?` marks an insecure location, and `!` a blocked one.
    fn route(conf: &RegistriesConf, name: &str) -> String {
        let show = |it: Location| it.name + &"?"[..it.is_insecure.into()] + &"!"[..it.blocked_by.is_some().into()];
        conf.locations(name).into_iter().map(show).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_longest_prefix_gives_the_mirrors_and_the_location() {
        let conf = parse(&[r#"
            unqualified-search-registries = ["other.example"]
            registry = [
                {location = "a.example", mirror = [{location = "m.example/a/", insecure = true}, {location = "n.example"}]},
                {location = "a.example", blocked = true},
                {prefix = "a.example/team", Location = "b.example:5000/moved"},
                {prefix = "a.example/old:1", location = "a.example/new:2"},
                {prefix = "*.wild.example", insecure = true, mirror = [{location = "m.example/wild"}]},
                {location = "closed.example", blocked = true, mirror = [{location = "m.example"}]},
                {location = "d.example", mirror-by-digest-only = true, mirror = [{location = "closed.example"}]},
                {location = "e.example", mirror = [
                    {location = "tags.example", pull-from-mirror = "tag-only"},
                    {location = "digests.example", pull-from-mirror = "digest-only"},
                ]},
            ]"#])
        .unwrap();
        let cases = [
            ("a.example/x:1", "m.example/a/x:1? n.example/x:1 a.example/x:1"),
            ("a.example:5000/x:1", "a.example:5000/x:1"),
            ("a.example.org/x:1", "a.example.org/x:1"),
            ("a.example/team/x:1", "b.example:5000/moved/x:1"),
            ("a.example/team:1", "b.example:5000/moved:1"),
            ("a.example/teams:1", "m.example/a/teams:1? n.example/teams:1 a.example/teams:1"),
            ("a.example/old:1", "a.example/new:2"),
            ("x.y.wild.example/x:1", "m.example/wild/x:1 x.y.wild.example/x:1?"),
            ("wild.example/x:1", "wild.example/x:1"),
            ("z.example/x.wild.example:1", "z.example/x.wild.example:1"),
            ("closed.example/x:1", "m.example/x:1 closed.example/x:1!"),
            ("d.example/x:1", "d.example/x:1"),
            ("d.example/x@d", "closed.example/x@d! d.example/x@d"),
            ("e.example/x:1", "tags.example/x:1 e.example/x:1"),
            ("e.example/x@d", "digests.example/x@d e.example/x@d"),
        ];
        for (name, expected) in cases {
            assert_eq!(route(&conf, name), expected);
        }
    }

    #[test]
    fn a_later_file_replaces_whole_tables_and_the_first_format_counts() {
        let first = "[registries.insecure]\nregistries = ['a.example', 'b.example']\n[registries.block]\nregistries = ['b.example']";
        let conf = parse(&[first, "[[registry]]\nlocation = 'a.example'\n[[registry.mirror]]\nlocation = 'm.example'"]);
        let routes = ["a.example/x:1", "b.example/x:1"].map(|name| route(conf.as_ref().unwrap(), name));
        assert_eq!(routes, ["m.example/x:1 a.example/x:1", "b.example/x:1?!"]);
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, fault) in [
            ("\n[[registry]", "line 2"),
            ("[[registry]]\ninsecure = true", "neither a prefix nor a location"),
            ("[[registry]]\nlocation = 'https://a.example'", "without its scheme"),
            ("[[registry]]\nprefix = '*.example/team'", "must end with its domain"),
            ("[[registry]]\nlocation = 'a'\n[[registry.mirror]]", "a mirror of a has no location"),
            ("registry = [{location = 'a', mirror = [{location = 'b', pull-from-mirror = 'tag'}]}]", "not \"tag\""),
            ("[[registry]]\nlocation = 'a'\nblocked = 'yes'", "not true or false"),
        ] {
            let refusal = parse(&[text]).unwrap_err().to_string();
            assert!(refusal.contains(fault), "{refusal}");
        }
    }

    #[test]
    fn a_users_file_hides_the_systems_with_its_drop_ins() {
        let top = tempfile::tempdir().unwrap();
        let put = |name: &str| {
            let path = top.path().join(name.replace("d/", "registries.conf.d/"));
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(&path, "").unwrap();
            path
        };
        let [main, second, first, users, ..] = [
            "etc/registries.conf",
            "etc/d/9.conf",
            "etc/d/10.conf",
            "user/d/0.conf",
            "etc/d/a.conf~",
            "etc/d/a.conf/b.conf",
        ]
        .map(put);
        let found = |chosen| files(chosen, &top.path().join("etc"), Some(&top.path().join("user")));
        assert_eq!(found(None), [&main, &first, &second, &users].map(PathBuf::clone));
        let own = put("user/registries.conf");
        assert_eq!(found(None), [own, users.clone()]);
        assert_eq!(found(Some("chosen".into())), ["chosen".into(), first, second, users]);
    }
}
