//! Whether a path that was recorded elsewhere still leads to a file that may be run.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::shared::follow_links;

/// The first folder, link or file on the way to `path` through which another user could have put
/// their own code there.
///
/// Root and the program's owner count as this user, since either could change the program itself.
pub(crate) fn exposed_part(path: &Path) -> Option<PathBuf> {
    // SAFETY: neither call has a precondition.
    let (user, group) = unsafe { (libc::geteuid(), libc::getegid()) };
    let author = fs::metadata("/proc/self/exe").map_or(user, |program| program.uid());
    // A group that is numbered like its user is that user's alone, by the usual convention.
    let own_group = (user == group).then_some(group);
    let is_safe = |file: Metadata| {
        let is_writable = file.mode() & libc::S_IWOTH != 0
            || file.mode() & libc::S_IWGRP != 0 && Some(file.gid()) != own_group;
        // In a sticky folder, such as /tmp, only an entry's owner can replace it.
        let is_sticky = file.is_dir() && file.mode() & libc::S_ISVTX != 0;
        [0, user, author].contains(&file.uid()) && (file.is_symlink() || is_sticky || !is_writable)
    };
    let (root, mut exposed) = (Path::new("/"), None);
    follow_links(root, path, |part, _| {
        let part = root.join(part);
        if exposed.is_none() && !fs::symlink_metadata(&part).is_ok_and(is_safe) {
            exposed = Some(part);
        }
    });
    exposed
}
