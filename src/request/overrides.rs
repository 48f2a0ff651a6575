//! The variables that the user sets on purpose: `--env`, `--env-file` and `APPTAINERENV_NAME`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::options::Options;
use crate::report::{self, message};

use crate::shell::{Bytes, Powers, Shell, Stop, is_name};

/// Weakest first.
pub const PREFIXES: [&str; 3] = ["SINGULARITYENV_", "APPTAINERENV_", "GPURUNENV_"];

/// What the image's scripts, or one `--env-file`, may take.
pub const TIME_LIMIT: Duration = Duration::from_secs(60);

pub type Overrides = BTreeMap<Bytes, Override>;
type Variables = BTreeMap<Bytes, Bytes>;

#[derive(Clone, Debug)]
pub struct Override {
    pub value: Bytes,
    /// The flag or variable that it came from.
    pub origin: String,
}

pub(super) fn resolve(options: &Options, image: &OsStr) -> Result<Overrides> {
    let host = std::env::vars_os().map(|(name, value)| (name.into_vec(), value.into_vec())).collect();
    merge(&host, &options.items("env-file"), options.values("env"), image)
}

/// Flags beat files, and files beat the host's prefixed variables.
fn merge(host: &Variables, files: &[PathBuf], flags: &[impl AsRef<OsStr>], image: &OsStr) -> Result<Overrides> {
    let mut overrides = BTreeMap::new();
    let mut add = |(name, value), origin: String| drop(overrides.insert(name, Override { value, origin }));
    for prefix in PREFIXES {
        for (variable, value) in host {
            if let Some(name) = variable.strip_prefix(prefix.as_bytes()) {
                add((name.to_vec(), value.clone()), String::from_utf8_lossy(variable).into_owned());
            }
        }
    }
    for file in files {
        read_file(file, host, image)?.into_iter().for_each(|pair| add(pair, format!("--env-file {}", file.display())));
    }
    for text in flags {
        split_flag(text.as_ref().as_bytes())?.into_iter().for_each(|pair| add(pair, "--env".into()));
    }
    overrides.retain(|name: &Bytes, Override { origin, .. }| {
        match &name[..] {
            b"" => report::warning(format_args!("{origin}: a variable with no name is ignored")),
            b"HOME" => report::warning(message!("{origin}: HOME cannot be set this way").hint("use --home")),
            b"UID" | b"GID" => {}
            _ => return true,
        }
        false
    });
    Ok(overrides)
}

/// With one `=` the value is all that follows. With more, it is a comma-separated list in which quotes protect commas.
fn split_flag(text: &[u8]) -> Result<Vec<(Bytes, Bytes)>> {
    let items: Vec<Bytes> = match memchr::memchr_iter(b'=', text).count() {
        0 | 1 => vec![text.strip_prefix(b"\"").and_then(|inner| inner.strip_suffix(b"\"")).unwrap_or(text).to_vec()],
        _ => {
            let mut reader =
                csv::ReaderBuilder::new().has_headers(false).terminator(csv::Terminator::Any(0)).from_reader(text);
            reader.byte_records().next().transpose()?.iter().flatten().map(<[u8]>::to_vec).collect()
        }
    };
    let split = |item: &Bytes| match memchr::memchr(b'=', item) {
        Some(mark) => Ok((item[..mark].to_vec(), item[mark + 1..].to_vec())),
        None => Err(message!(
            "--env {}: `{}` is not NAME=VALUE",
            String::from_utf8_lossy(text),
            String::from_utf8_lossy(item)
        )
        .hint("give each variable its own --env, or quote as in --env '\"A=1,2\",B=3'")
        .usage()),
    };
    items.iter().map(split).collect()
}

/// Evaluates a file as shell. It sees the host's variables, and yields those that it assigns or exports.
fn read_file(file: &Path, host: &Variables, image: &OsStr) -> Result<Vec<(Bytes, Bytes)>> {
    let mut shell = Shell::new("gpurun", Vec::new(), Powers::VariablesOnly, TIME_LIMIT);
    let text = shell.read_script(file).with_context(|| format!("cannot read --env-file {}", file.display()))?;
    // Read as shell, such a file would give one long value, or none.
    let is_one_line = !text.contains(&b'\n') && text.trim_ascii_end().contains(&b'\r');
    let hint = "save it as UTF-8, with Unix or Windows line endings";
    ensure!(
        !text.contains(&0) && !is_one_line,
        message!("--env-file {} is not a text file", file.display()).hint(hint)
    );
    for (name, value) in host.iter().filter(|(name, _)| is_name(name) && *name != b"IFS") {
        shell.set(&String::from_utf8_lossy(name), value);
    }
    let local = std::path::absolute(image).ok().filter(|path| path.exists());
    for name in ["APPTAINER_IMAGE", "SINGULARITY_IMAGE"] {
        shell.set(name, local.as_ref().map_or(image, |path| path.as_os_str()).as_bytes());
    }
    shell.export_all();
    match shell.source(file, &text) {
        Ok(_) | Err(Stop::Exit(0)) => Ok(shell.exported()),
        Err(Stop::Failed(text)) => {
            bail!(message!("{text}").hint("an --env-file is read as shell, so quote a value with spaces: NAME=\"a b\""))
        }
        Err(_) => bail!("--env-file {} ended with a failure", file.display()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_beat_files_which_beat_each_prefix_in_turn() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "D=file\nE=file\nF=$APPTAINER_IMAGE\n").unwrap();
        let names = PREFIXES.into_iter().zip(["ABCDE", "BCDE", "CDE"]);
        let host = names.flat_map(|(prefix, names)| {
            names.chars().map(move |name| (format!("{prefix}{name}").into(), prefix.into()))
        });
        let merged =
            merge(&host.collect(), &[file.path().into()], &["E=first", "E=flag"], "docker://a".as_ref()).unwrap();
        let values: Vec<&str> = merged.values().map(|given| str::from_utf8(&given.value).unwrap()).collect();
        assert_eq!(values, ["SINGULARITYENV_", "APPTAINERENV_", "GPURUNENV_", "file", "flag", "docker://a"]);
    }

    #[test]
    fn a_flag_with_one_equals_sign_is_one_variable_and_otherwise_a_list() {
        let cases: [(&str, &[(&str, &str)]); 8] = [
            ("A=", &[("A", "")]),
            ("A=0,1,2", &[("A", "0,1,2")]),
            ("A=\"q\"", &[("A", "\"q\"")]),
            ("\"A=a b\"", &[("A", "a b")]),
            ("A=x=y", &[("A", "x=y")]),
            ("A=1,B=2\n3", &[("A", "1"), ("B", "2\n3")]),
            ("\"A=1,2\",B=3", &[("A", "1,2"), ("B", "3")]),
            ("A={\"a\":\"b=c\"}", &[("A", "{\"a\":\"b=c\"}")]),
        ];
        for (text, expected) in cases {
            let expected: Vec<(Bytes, Bytes)> =
                expected.iter().map(|&(name, value)| (name.into(), value.into())).collect();
            assert_eq!(split_flag(text.as_bytes()).unwrap(), expected, "--env {text}");
        }
        for text in ["", "A", "A=1,B=2,3"] {
            assert_eq!(
                split_flag(text.as_bytes()).unwrap_err().downcast::<crate::report::Message>().unwrap().status,
                Some(1),
                "--env {text}"
            );
        }
    }
}
