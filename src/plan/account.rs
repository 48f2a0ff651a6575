//! The caller's account, and the `passwd` and `group` files that name it inside.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::unistd::{Gid, Group, User, getegid, geteuid, getgroups};

use super::mount::{Mount, Source};
use crate::format::tree::Tree;
use crate::image;
use crate::request::settings::folders;

const MAX_FILE_SIZE: u64 = 64 << 20;

pub struct Account {
    /// As seen inside.
    pub uid: u32,
    gid: u32,
    name: Vec<u8>,
    full_name: Vec<u8>,
    shell: PathBuf,
    /// On the host. An account that no name service knows may have none.
    pub home: Option<PathBuf>,
    pub is_fakeroot: bool,
}

impl Account {
    /// It asks the host's name service, since LDAP users are in no file.
    pub fn of_caller(is_fakeroot: bool) -> Account {
        let (uid, gid) = if is_fakeroot { (0, 0) } else { (geteuid().as_raw(), getegid().as_raw()) };
        let (name, full_name, shell, home) = match User::from_uid(geteuid()) {
            Ok(Some(user)) => (user.name, user.gecos.into_bytes(), user.shell, Some(user.dir)),
            _ => {
                let name = std::env::var("USER").ok().filter(|name| !name.is_empty());
                let name = name.unwrap_or_else(|| format!("user{}", geteuid()));
                (name, Vec::new(), "/bin/sh".into(), folders::absolute_variable("HOME"))
            }
        };
        let name = if is_fakeroot { "root".into() } else { name.into_bytes() };
        Account { uid, gid, name, full_name, shell, home: home.filter(|home| home.is_absolute()), is_fakeroot }
    }

    pub fn files(&self, tree: &dyn Tree, home: &Path) -> [Mount; 2] {
        let file = |path: &str, extend: &dyn Fn(&[u8]) -> Vec<u8>| {
            let original = image::read_file(tree, path.as_ref(), MAX_FILE_SIZE).ok().flatten().unwrap_or_default();
            Mount::new(Source::Content { bytes: extend(&original), mode: 0o644 }, path, "names the caller").optional()
        };
        [
            file("/etc/passwd", &|original| self.passwd(original, home)),
            file("/etc/group", &|original| self.group(original, &self.groups())),
        ]
    }

    /// If the image already has the caller's uid, that entry keeps its name and gets the home.
    fn passwd(&self, original: &[u8], home: &Path) -> Vec<u8> {
        let (uid, gid, home) = (self.uid.to_string(), self.gid.to_string(), home.as_os_str().as_bytes());
        let mut entries = entries(original);
        match entries.iter_mut().find(|fields| fields.len() == 7 && fields[2] == uid.as_bytes()) {
            Some(fields) => fields[5] = home,
            None => {
                let shell = self.shell.as_os_str().as_bytes();
                entries.push(vec![&self.name, b"x", uid.as_bytes(), gid.as_bytes(), &self.full_name, home, shell]);
            }
        }
        join(&entries)
    }

    fn groups(&self) -> Vec<(u32, String)> {
        if self.is_fakeroot {
            return vec![(0, "root".into())];
        }
        let mut gids = getgroups().unwrap_or_default();
        gids.retain(|gid| gid.as_raw() != self.gid);
        gids.insert(0, Gid::from_raw(self.gid));
        let name =
            |gid: Gid| Group::from_gid(gid).ok().flatten().map_or_else(|| format!("group{gid}"), |group| group.name);
        gids.into_iter().map(|gid| (gid.as_raw(), name(gid))).collect()
    }

    fn group(&self, original: &[u8], groups: &[(u32, String)]) -> Vec<u8> {
        let gids: Vec<String> = groups.iter().map(|(gid, _)| gid.to_string()).collect();
        let mut entries = entries(original);
        for ((_, name), gid) in groups.iter().zip(&gids) {
            entries.push(vec![name.as_bytes(), b"x", gid.as_bytes(), &self.name]);
        }
        join(&entries)
    }
}

fn entries(file: &[u8]) -> Vec<Vec<&[u8]>> {
    let lines = file.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
    lines.map(|line| line.split(|&byte| byte == b':').collect()).collect()
}

/// The format has no escapes, so a separator within a field is replaced.
fn join(entries: &[Vec<&[u8]>]) -> Vec<u8> {
    let mut file = Vec::new();
    for fields in entries {
        for (index, field) in fields.iter().enumerate() {
            file.extend(field.iter().map(|&byte| if matches!(byte, b':' | b'\n') { b'_' } else { byte }));
            file.push(if index + 1 < fields.len() { b':' } else { b'\n' });
        }
    }
    file
}

#[cfg(test)]
mod tests {
    use super::*;

    fn account(uid: u32) -> Account {
        let (name, full_name) = (b"me".to_vec(), b"A:B\nroot".to_vec());
        Account { uid, gid: 50, name, full_name, shell: "/bin/sh".into(), home: None, is_fakeroot: false }
    }

    #[test]
    fn the_caller_gets_one_line_whatever_its_fields_hold() {
        let passwd = account(7).passwd(b"root:x:0:0::/root:/bin/sh", Path::new("/a:b\nc"));
        assert_eq!(passwd, b"root:x:0:0::/root:/bin/sh\nme:x:7:50:A_B_root:/a_b_c:/bin/sh\n");
    }

    #[test]
    fn an_image_user_with_the_same_uid_keeps_its_name() {
        let passwd = account(1000).passwd(b"ubuntu:x:1000:1000:U:/home/ubuntu:/bin/bash\n", Path::new("/h"));
        assert_eq!(passwd, b"ubuntu:x:1000:1000:U:/h:/bin/bash\n");
    }

    #[test]
    fn each_group_gets_a_line() {
        let group = account(7).group(b"root:x:0:\n", &[(50, "staff".into()), (9, "lab".into())]);
        assert_eq!(group, b"root:x:0:\nstaff:x:50:me\nlab:x:9:me\n");
    }
}
