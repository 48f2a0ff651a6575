//! The two spellings of a bind: `--bind` and `--mount`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::report::message;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bind {
    /// As typed, so perhaps relative.
    pub source: PathBuf,
    /// `None` stands for the source's absolute path.
    pub target: Option<PathBuf>,
    pub is_read_only: bool,
    /// The source is an image, and this is the directory to take from it.
    pub image_directory: Option<PathBuf>,
    /// The source is a SIF, and this is the object to take from it.
    pub object: Option<u32>,
}

impl Bind {
    /// Parses `SRC[:DST[:OPTION,...]],...`.
    pub fn parse_list(list: &OsStr) -> Result<Vec<Bind>> {
        parse_list(list.as_bytes()).map_err(|error| {
            let form = "write SOURCE[:TARGET[:ro]], with a backslash before a comma or colon that is part of a path";
            message!("bad bind {}", list.display()).because(error).hint(form).into()
        })
    }

    /// Parses one CSV record of `key=value` fields a line.
    pub fn parse_mounts(lines: &OsStr) -> Result<Vec<Bind>> {
        let mut reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(lines.as_bytes());
        reader.byte_records().map(|record| parse_mount(&record?)).collect::<Result<_>>().map_err(|error| {
            message!("bad mount {}", lines.display())
                .because(error)
                .hint("write type=bind,source=PATH,destination=PATH[,ro]")
                .into()
        })
    }

    /// Applies an option, or says that the word is none.
    fn set_option(&mut self, word: &[u8]) -> Result<bool> {
        match split_field(word) {
            (b"ro", None) => self.is_read_only = true,
            (b"rw", None) => self.is_read_only = false,
            (b"image-src", directory) => {
                self.image_directory = Some(PathBuf::from("/").join(path(directory.unwrap_or(b""))))
            }
            (b"id", Some(number)) => {
                let number = str::from_utf8(number).ok().and_then(|number| number.parse().ok());
                self.object = Some(number.filter(|&number| number > 0).context("id takes an object's number, from 1")?);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn checked(self) -> Result<Bind> {
        ensure!(!self.source.as_os_str().is_empty(), "the source is empty");
        if let Some(target) = &self.target {
            ensure!(target.is_absolute(), "the target {} is not an absolute path", target.display());
        }
        Ok(self)
    }

    pub fn with_absolute_target(self) -> Result<Bind> {
        let target =
            std::path::absolute(self.target()).with_context(|| format!("cannot bind {}", self.source.display()))?;
        Ok(Bind { target: Some(target), ..self })
    }

    pub fn target(&self) -> &Path {
        self.target.as_ref().unwrap_or(&self.source)
    }

    pub fn is_image(&self) -> bool {
        self.image_directory.is_some() || self.object.is_some()
    }
}

fn parse_list(list: &[u8]) -> Result<Vec<Bind>> {
    let mut binds: Vec<Bind> = Vec::new();
    let mut is_among_options = false;
    for item in split_items(list) {
        if let ([word], true, Some(last)) = (&item[..], is_among_options, binds.last_mut())
            && last.set_option(word)?
        {
            continue;
        }
        is_among_options = item.len() == 3;
        let mut fields = item.iter().map(|field| field.trim_ascii());
        let source = path(fields.next().unwrap_or_default());
        // Scripts build lists with "$LIST,/data", which leaves empty items.
        if source.as_os_str().is_empty() && item.len() == 1 {
            continue;
        }
        let target = fields.next().filter(|target| !target.is_empty()).map(path);
        let mut bind = Bind { source, target, ..Bind::default() };
        if let Some(option) = fields.next().filter(|option| !option.is_empty()) {
            ensure!(bind.set_option(option)?, "{} is not ro, rw, image-src or id", path(option).display());
        }
        ensure!(fields.next().is_none(), "it has too many colons");
        binds.push(bind.checked()?);
    }
    Ok(binds)
}

/// Splits at commas, then at colons, unless a backslash escapes them.
fn split_items(list: &[u8]) -> Vec<Vec<Vec<u8>>> {
    let (mut items, mut item, mut field) = (Vec::new(), Vec::new(), Vec::new());
    let mut bytes = list.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => field.push(bytes.next_if(|next| matches!(next, b',' | b':')).unwrap_or(byte)),
            b':' => item.push(std::mem::take(&mut field)),
            b',' => {
                item.push(std::mem::take(&mut field));
                items.push(std::mem::take(&mut item));
            }
            _ => field.push(byte),
        }
    }
    item.push(field);
    items.push(item);
    items
}

fn parse_mount(record: &csv::ByteRecord) -> Result<Bind> {
    let mut bind = Bind::default();
    for field in record {
        match split_field(field) {
            (b"type", Some(b"bind")) => {}
            (b"type", _) => bail!("the only type is bind"),
            (b"source" | b"src", Some(source)) => bind.source = path(source),
            (b"destination" | b"dst" | b"target", Some(target)) => bind.target = Some(path(target)),
            (b"ro" | b"readonly", value) => bind.is_read_only = !matches!(value, Some(b"false" | b"0")),
            (key, _) => ensure!(bind.set_option(field)?, "{} is not a known key", path(key).display()),
        }
    }
    ensure!(bind.target.is_some(), "it has no destination");
    bind.checked()
}

fn split_field(field: &[u8]) -> (&[u8], Option<&[u8]>) {
    match field.iter().position(|&byte| byte == b'=') {
        Some(index) => (&field[..index], Some(&field[index + 1..])),
        None => (field, None),
    }
}

fn path(bytes: &[u8]) -> PathBuf {
    OsString::from_vec(bytes.to_vec()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bind(source: &str, target: Option<&str>, is_read_only: bool) -> Bind {
        Bind { source: source.into(), target: target.map(PathBuf::from), is_read_only, ..Bind::default() }
    }

    #[test]
    fn a_list_splits_into_binds_and_their_options() {
        let part = Bind { image_directory: Some("/sub".into()), object: Some(4), ..bind("d.sif", Some("/d"), true) };
        let cases = [
            ("/data", vec![bind("/data", None, false)]),
            (
                "/a,/b:/mnt:ro,/c",
                vec![bind("/a", None, false), bind("/b", Some("/mnt"), true), bind("/c", None, false)],
            ),
            (",/a,, /b,", vec![bind("/a", None, false), bind("/b", None, false)]),
            ("/a::ro", vec![bind("/a", None, true)]),
            ("/a,ro", vec![bind("/a", None, false), bind("ro", None, false)]),
            (r"/a\,b\:c\d:/é f", vec![bind(r"/a,b:c\d", Some("/é f"), false)]),
            ("d.sif:/d:image-src=/sub,ro,id=4,/w", vec![part, bind("/w", None, false)]),
        ];
        for (list, expected) in cases {
            assert_eq!(Bind::parse_list(list.as_ref()).unwrap(), expected, "--bind {list}");
        }
    }

    #[test]
    fn mounts_are_csv_records() {
        let binds = Bind::parse_mounts("type=bind,\"src=/c,d\",dst=/c\r\nsource=/a:b,target=/a,readonly".as_ref());
        assert_eq!(binds.unwrap(), [bind("/c,d", Some("/c"), false), bind("/a:b", Some("/a"), true)]);
    }

    #[test]
    fn a_wrong_bind_gets_its_cause() {
        for (list, cause) in [
            ("/a:b", "not an absolute path"),
            ("/a:/b:bogus", "bogus is not ro"),
            (":/b", "source is empty"),
            ("/a:/b:ro:rw", "too many colons"),
            ("/a:/b:id=0", "from 1"),
        ] {
            let error = Bind::parse_list(list.as_ref()).unwrap_err().to_string();
            assert!(error.contains(cause), "--bind {list}: {error}");
        }
        for (mount, cause) in
            [("type=tmpfs,dst=/a", "only type"), ("src=/a", "no destination"), ("src=/a,dst=/a,x=1", "x is not")]
        {
            let error = Bind::parse_mounts(mount.as_ref()).unwrap_err().to_string();
            assert!(error.contains(cause), "--mount {mount}: {error}");
        }
    }
}
