//! The user's own copies of the plugin, one for each build.

use std::env;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{FlockOperation, Mode, OFlags, StatVfsMountFlags, flock, statvfs};
use tempfile::NamedTempFile;

use super::file::{CONTENT, DIGEST, FILE_NAME, holds_plugin};
use super::ownership::{Trusted, home, user};

const PRIVATE: u32 = 0o700;

/// Where a user's plugins may be kept. The places that hosts usually share come first.
pub fn stores() -> Vec<PathBuf> {
    let named = |name| env::var_os(name).map(PathBuf::from);
    let caches = [
        named("XDG_CACHE_HOME"),
        home().map(|home| home.join(".cache")),
    ];
    let scratch = [
        Some("/tmp".into()),
        Some("/var/tmp".into()),
        named("TMPDIR"),
        named("XDG_RUNTIME_DIR"),
        Some("/dev/shm".into()),
    ];
    let bases = caches.into_iter().chain(scratch).flatten();
    bases
        .filter(|base| base.is_absolute())
        .map(|base| base.join(format!("tagmq-{}", user())))
        .collect()
}

/// Makes and checks the folder that a store lies in, so that what follows cannot be led astray.
pub fn make_base<'a>(store: &'a Path, trusted: &Trusted) -> io::Result<&'a Path> {
    let base = store.parent().unwrap_or(store);
    DirBuilder::new()
        .recursive(true)
        .mode(PRIVATE)
        .create(base)?;
    trusted.check_path(base).map(|()| base)
}

/// Returns this build's folder in the store, made or mended.
pub fn unpack(store: &Path, trusted: &Trusted) -> io::Result<PathBuf> {
    make_private(store)?;
    if statvfs(store)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("mounted noexec"));
    }
    let folder = store.join(DIGEST);
    make_private(&folder)?;
    remove_strays(&folder)?;
    if trusted.check_folder(&folder).is_err() || !holds_plugin(&folder) {
        // Staged outside the folder: a file that vanishes while Open MPI lists it ends the scan.
        let mut staged = NamedTempFile::new_in(store)?;
        staged.write_all(CONTENT)?;
        // A network file system may report a full quota no sooner than this.
        staged.as_file().sync_data()?;
        staged.persist(folder.join(FILE_NAME))?;
        trusted.check_folder(&folder)?;
    }
    // Tidying is no reason to stop a job.
    let _ = File::open(&folder).and_then(|it| it.set_modified(SystemTime::now()));
    let _ = remove_old_copies(store);
    Ok(folder)
}

/// Marks the plugin as in use for as long as this process, or the launcher that it becomes, lives.
pub fn hold(folder: &Path) {
    if let Ok(file) = rustix::fs::open(folder.join(FILE_NAME), OFlags::RDONLY, Mode::empty()) {
        let _ = flock(&file, FlockOperation::NonBlockingLockShared);
        std::mem::forget(file);
    }
}

/// Other builds' copies go, unless a job holds them. The two that were used last stay for a month,
/// since a shell may have named one by `tagmq env`.
fn remove_old_copies(store: &Path) -> io::Result<()> {
    const MONTH: Duration = Duration::from_secs(30 * 24 * 3600);
    let mut others = Vec::new();
    for entry in fs::read_dir(store)?
        .flatten()
        .filter(|it| it.file_name() != DIGEST)
    {
        let found = entry.metadata()?;
        let age = found.modified()?.elapsed().unwrap_or_default();
        if found.is_dir() {
            others.push((age, entry.path()));
        } else if age > MONTH {
            fs::remove_file(entry.path())?;
        }
    }
    others.sort();
    for (index, (age, folder)) in others.into_iter().enumerate() {
        // Over NFS, only a file that is open for writing can be locked so.
        let try_lock = |file| flock::<File>(file, FlockOperation::NonBlockingLockExclusive);
        let lock = File::options()
            .write(true)
            .open(folder.join(FILE_NAME))
            .map(try_lock);
        let is_needed = match lock {
            Ok(Err(rustix::io::Errno::WOULDBLOCK)) => true,
            // The file system has no locks, so a job may be using it.
            Ok(Err(_)) => age < MONTH,
            _ => index < 2 && age < MONTH,
        };
        if !is_needed {
            fs::remove_dir_all(folder)?;
        }
    }
    Ok(())
}

fn make_private(folder: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    builder.recursive(true).mode(PRIVATE).create(folder)?;
    let found = fs::symlink_metadata(folder)?;
    if !found.is_dir() || found.uid() != user() {
        return Err(io::Error::other("a link, or another user's folder"));
    }
    if found.mode() & 0o777 != PRIVATE {
        fs::set_permissions(folder, Permissions::from_mode(PRIVATE))?;
    }
    Ok(())
}

/// Open MPI would load any other component in the folder, and stop at a dangling link.
fn remove_strays(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let removed = match entry.file_type()?.is_dir() {
            true => fs::remove_dir_all(entry.path()),
            false if entry.file_name() == FILE_NAME => continue,
            false => fs::remove_file(entry.path()),
        };
        match removed {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
