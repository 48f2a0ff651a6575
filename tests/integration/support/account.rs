//! The unprivileged user that runs everything under test.

use std::sync::LazyLock;

use nix::unistd::{User, geteuid};

pub type Account = User;

/// The caller; or for root, the account that `tests/tools/setup` makes, with `nobody` standing in until then.
pub fn account() -> &'static Account {
    static ACCOUNT: LazyLock<Account> = LazyLock::new(|| {
        let found = match is_root() {
            true => ["gpurun-test", "nobody"].into_iter().find_map(|name| User::from_name(name).unwrap()),
            false => User::from_uid(geteuid()).unwrap(),
        };
        found.expect("no account to run the tests as")
    });
    &ACCOUNT
}

pub(super) fn is_root() -> bool {
    geteuid().is_root()
}
