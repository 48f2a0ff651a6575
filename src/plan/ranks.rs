//! Whether a launch meets the other ranks on its node, and what it needs where it cannot read their memory.

use std::ffi::OsString;

use crate::host::group::Group;
use crate::request::launch::Request;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ranks {
    /// `None` for a launch without peers on this node.
    pub group: Option<Group>,
    /// It shares a user namespace and an image server with them.
    pub meets: bool,
    /// It has peers whose memory it cannot read: it is in another user namespace, or has a pid namespace of its own.
    pub is_isolated: bool,
}

impl Ranks {
    pub(super) fn new(request: &Request, group: Option<Group>, has_user_namespace: bool) -> Ranks {
        let group = group.filter(|_| request.instance.is_none());
        let meets = request.isolation.sharing != Some(false);
        let is_isolated = request.isolation.pid || (has_user_namespace && !meets);
        Ranks { group, meets: group.is_some() && meets, is_isolated: group.is_some() && is_isolated }
    }
}

/// What keeps MPI from hanging or crashing in an isolated rank.
pub fn no_single_copy() -> [(OsString, OsString); 4] {
    [
        ("OMPI_MCA_btl_vader_single_copy_mechanism", "none"),
        ("OMPI_MCA_smsc", "^cma"),
        ("UCX_POSIX_USE_PROC_LINK", "n"),
        ("UCX_TLS", "^cma"),
    ]
    .map(|(name, value)| (name.into(), value.into()))
}
