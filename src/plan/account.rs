//! The `passwd` and `group` files that name the caller inside.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::mount::Mount;
use crate::format::tree::Tree;
use crate::host::Account;
use crate::image;

const MAX_FILE_SIZE: u64 = 64 << 20;

pub fn files(account: &Account, is_fakeroot: bool, tree: &dyn Tree, home: &Path) -> [Mount; 2] {
    let root = Account { uid: 0, gid: 0, name: "root".into(), groups: vec![(0, "root".into())], ..account.clone() };
    let account = if is_fakeroot { &root } else { account };
    let own = |path: &str| image::read_file(tree, path.as_ref(), MAX_FILE_SIZE).ok().flatten().unwrap_or_default();
    [
        Mount::generated(passwd(account, &own("/etc/passwd"), home), "/etc/passwd", "names the caller").optional(),
        Mount::generated(group(account, &own("/etc/group")), "/etc/group", "names the caller").optional(),
    ]
}

/// If the image already has the caller's uid, that entry keeps its name and gets the home.
fn passwd(account: &Account, original: &[u8], home: &Path) -> Vec<u8> {
    let (uid, gid, home) = (account.uid.to_string(), account.gid.to_string(), home.as_os_str().as_bytes());
    let mut entries = entries(original);
    match entries.iter_mut().find(|fields| fields.len() == 7 && fields[2] == uid.as_bytes()) {
        Some(fields) => fields[5] = home,
        None => {
            let (name, shell) = (account.name.as_bytes(), account.shell.as_os_str().as_bytes());
            entries.push(vec![name, b"x", uid.as_bytes(), gid.as_bytes(), &account.full_name, home, shell]);
        }
    }
    join(&entries)
}

fn group(account: &Account, original: &[u8]) -> Vec<u8> {
    let gids: Vec<String> = account.groups.iter().map(|(gid, _)| gid.to_string()).collect();
    let mut entries = entries(original);
    for ((_, name), gid) in account.groups.iter().zip(&gids) {
        entries.push(vec![name.as_bytes(), b"x", gid.as_bytes(), account.name.as_bytes()]);
    }
    join(&entries)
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
        let (name, full_name) = ("me".into(), b"A:B\nroot".to_vec());
        let groups = vec![(50, "staff".into()), (9, "lab".into())];
        Account { uid, gid: 50, name, full_name, shell: "/bin/sh".into(), home: None, groups }
    }

    #[test]
    fn the_caller_gets_one_line_whatever_its_fields_hold() {
        let passwd = passwd(&account(7), b"root:x:0:0::/root:/bin/sh", Path::new("/a:b\nc"));
        assert_eq!(passwd, b"root:x:0:0::/root:/bin/sh\nme:x:7:50:A_B_root:/a_b_c:/bin/sh\n");
    }

    #[test]
    fn an_image_user_with_the_same_uid_keeps_its_name() {
        let passwd = passwd(&account(1000), b"ubuntu:x:1000:1000:U:/home/ubuntu:/bin/bash\n", Path::new("/h"));
        assert_eq!(passwd, b"ubuntu:x:1000:1000:U:/h:/bin/bash\n");
    }

    #[test]
    fn each_group_gets_a_line() {
        let group = group(&account(7), b"root:x:0:\n");
        assert_eq!(group, b"root:x:0:\nstaff:x:50:me\nlab:x:9:me\n");
    }
}
