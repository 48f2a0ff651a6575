//! The caller's account.

use std::path::PathBuf;

use nix::unistd::{Group, User, getegid, geteuid, getgroups};

use super::allocation::Variables;

#[derive(Clone, Debug, Default)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub name: String,
    pub full_name: Vec<u8>,
    pub shell: PathBuf,
    /// An account that no name service knows may have none.
    pub home: Option<PathBuf>,
    /// Numbers and names, the primary group first.
    pub groups: Vec<(u32, String)>,
}

impl Account {
    /// It asks the host's name service, since LDAP users are in no file.
    pub fn of_caller(variables: &Variables) -> Account {
        let (uid, gid) = (geteuid(), getegid());
        let (name, full_name, shell, home) = match User::from_uid(uid) {
            Ok(Some(user)) => (user.name, user.gecos.into_bytes(), user.shell, Some(user.dir)),
            _ => {
                let name = variables.text("USER").map_or_else(|| format!("user{uid}"), str::to_owned);
                (name, Vec::new(), "/bin/sh".into(), variables.get("HOME").map(PathBuf::from))
            }
        };
        let group_name = |gid| Group::from_gid(gid).ok().flatten().map_or_else(|| format!("group{gid}"), |it| it.name);
        let others = getgroups().unwrap_or_default().into_iter().filter(|&other| other != gid);
        let groups = [gid].into_iter().chain(others).map(|gid| (gid.as_raw(), group_name(gid))).collect();
        let home = home.filter(|home| home.is_absolute());
        Account { uid: uid.as_raw(), gid: gid.as_raw(), name, full_name, shell, home, groups }
    }
}
