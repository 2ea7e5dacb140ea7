//! The user's own secret, for launchers that pass none.

use std::{
    env,
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::Path,
};

use crate::{Error, Result, net::Credentials};

/// The secret in the user's home, which is made on first use. A home that cannot hold it, as in
/// many containers, leaves one that only this machine knows.
pub(super) fn of_user() -> Result<String> {
    let user = rustix::process::geteuid().as_raw();
    let home = env::home_dir().filter(|home| home.is_absolute());
    let in_home = home.map(|home| home.join(".gpucomm/secret"));
    let (path, file, is_shared_folder) = match in_home.map(|path| (open_or_make(&path), path)) {
        Some((Ok(file), path)) => (path, Ok(file), false),
        _ => {
            let path = Path::new("/dev/shm").join(format!("gpucomm-secret-{user}"));
            (path.clone(), open_or_make(&path), true)
        }
    };
    let read = |mut file: File| {
        let (metadata, mut secret) = (file.metadata()?, String::new());
        file.read_to_string(&mut secret)?;
        if is_shared_folder && metadata.uid() != user {
            Err(io::Error::other("it is another user's"))
        } else if metadata.mode() & 0o077 != 0 {
            Err(io::Error::other("other users can open it, so delete it"))
        } else if secret.trim().is_empty() {
            Err(io::Error::other("it is empty, so delete it"))
        } else {
            Ok(secret.trim().to_owned())
        }
    };
    file.and_then(read).map_err(|error| {
        let problem = format!(
            "is needed, because {} is of no use: {error}",
            path.display()
        );
        Error::setting("GPUCOMM_TOKEN", problem)
    })
}

/// Many ranks on many hosts may do this at once. Linking a finished file lets only one of them win.
fn open_or_make(path: &Path) -> io::Result<File> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        opened => return opened,
    }
    let Credentials { name, token, .. } = Credentials::random().map_err(io::Error::other)?;
    let draft = path.with_extension(name);
    // The folder usually exists, and any other error shows in the next step.
    let _ = DirBuilder::new()
        .mode(0o700)
        .create(draft.parent().unwrap_or(path));
    let mut options = OpenOptions::new();
    let mut file = options
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&draft)?;
    let written = writeln!(file, "{token}").and_then(|()| file.sync_all());
    let linked = written.and_then(|()| fs::hard_link(&draft, path));
    let _ = fs::remove_file(draft);
    File::open(path).or_else(|error| linked.and(Err(error)))
}
