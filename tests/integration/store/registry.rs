//! Debian's `docker-registry` on loopback, filled by skopeo.

use std::path::Path;

use crate::support::*;

/// Dropping it stops the registry. All the registries of one scratch folder hold the same images.
pub struct Registry<'a> {
    scratch: &'a Scratch,
    address: String,
    _process: Running,
}

impl<'a> Registry<'a> {
    /// Plain HTTP, open to all. Needs `Program("docker-registry")` and `Program("skopeo")`.
    pub fn start(scratch: &'a Scratch) -> Self {
        Self::start_with(scratch, "", "")
    }

    /// `http` adds keys to that section of the configuration, and `more` adds sections, in YAML's one-line style.
    pub fn start_with(scratch: &'a Scratch, http: &str, more: &str) -> Self {
        let folder = scratch.mkdir(".registry");
        let name = tempfile::tempdir_in(&folder).unwrap().keep().with_extension("yml");
        let storage = folder.join("storage");
        let configuration = format!(
            "version: 0.1\nstorage: {{filesystem: {{rootdirectory: {storage:?}}}}}\n\
             http: {{addr: '127.0.0.1:0', {http}}}\n{more}\n"
        );
        let log = scratch.write(name.with_extension("log"), "");
        let serve = scratch.bash(r#"exec docker-registry serve "$1" > "$2" 2>&1"#);
        let process = serve.args([&scratch.write(name, configuration), &log]).spawn();
        let mut address = None;
        wait_until("the registry to listen", || {
            address = listening_address(&log);
            address.is_some()
        });
        Registry { scratch, address: address.unwrap(), _process: process }
    }

    /// `127.0.0.1:PORT`.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Copies what skopeo calls `source` to `NAME:TAG`, and returns the `docker://` reference.
    pub fn push(&self, source: &str, name: &str) -> String {
        self.push_with(&[], source, name)
    }

    pub fn push_with(&self, options: &[&str], source: &str, name: &str) -> String {
        let reference = format!("docker://{}/{name}", self.address);
        let copy = self.scratch.command("skopeo").args(["--insecure-policy", "copy", "-q", "--dest-tls-verify=false"]);
        copy.args(options).args([source, &reference]).run().succeeds();
        reference
    }

    /// Pushes the fixture whose runscript prints [`FIXTURE_OUTPUT`] as `app:1`.
    pub fn push_fixture(&self) -> String {
        self.push(&format!("oci:{}:full", fixture("oci").display()), "app:1")
    }
}

pub const FIXTURE_OUTPUT: &str = "[ep][cmd one][cmd2]\n";

fn listening_address(log: &Path) -> Option<String> {
    let text = std::fs::read_to_string(log).ok()?;
    let (_, rest) = text.split_once("listening on ")?;
    Some(rest[..rest.find([',', '"'])?].to_owned())
}
