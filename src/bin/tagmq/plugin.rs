//! Puts the plugin that this program carries where Open MPI can load it.

use std::env;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{FlockOperation, Mode, OFlags, StatVfsMountFlags, flock, statvfs};
use tagmq::internals::transport::Fault;
use tempfile::NamedTempFile;

pub const FILE_NAME: &str = "mca_mtl_tagmq.so";
pub const CONTENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/mca_mtl_tagmq.so"));
const DIGEST: &str = env!("TAGMQ_PLUGIN_DIGEST");
const PRIVATE: u32 = 0o700;

/// Returns a folder that holds the plugin alone, unpacking it first if need be.
pub fn folder() -> Result<PathBuf, Fault> {
    if let Some(folder) = installed() {
        return Ok(folder);
    }
    let mut failures = Vec::new();
    for store in stores() {
        match unpack(&store) {
            Ok(folder) => {
                hold(&folder);
                return Ok(folder);
            }
            Err(error) => failures.push(format!("{}: {error}", store.display())),
        }
    }
    Err(Fault::new(
        format!("the plugin has no place to go ({})", failures.join(", ")),
        "set XDG_CACHE_HOME to a folder of yours that is writable and not mounted noexec",
    ))
}

/// Unpacks into the folder that `tagmq run` chose on the job's first host.
pub fn replicate(folder: &Path) -> Result<(), Fault> {
    if holds_plugin(folder) {
        return Ok(());
    }
    let store = folder.parent().filter(|_| folder.ends_with(DIGEST));
    let unpacked = store.map_or_else(
        || Err(io::Error::other("it is not this build's folder")),
        unpack,
    );
    unpacked.map(drop).map_err(|error| {
        Fault::new(
            format!("cannot unpack the plugin in {}: {error}", folder.display()),
            "install the same tagmq on every host, or set XDG_CACHE_HOME to a folder that they share",
        )
    })
}

/// Shell commands that unpack the plugin on another host, or name that host and exit.
///
/// They suit any login shell, csh included. Open MPI passes them between double quotes, so they
/// have none of those and no dollar sign.
pub fn host_script(folder: &Path) -> Option<String> {
    let program = env::current_exe().ok().filter(|it| survives_launch(it))?;
    let complaint = quote(&format!(
        "tagmq: the host @HOST@ cannot see the plugin in {}; install tagmq there as {}, \
         or set XDG_CACHE_HOME to a folder that all hosts share",
        folder.display(),
        program.display(),
    ));
    let paths = [&program, folder, &folder.join(FILE_NAME)];
    let [program, folder, file] = paths.map(|it| quote(&it.to_string_lossy()));
    Some(format!(
        "test -x {program} && {program} unpack {folder} ; test -r {file} || \
         uname -n | xargs -I @HOST@ echo {complaint} | sh -c 'cat >&2; exit 1' || exit 1"
    ))
}

/// For a POSIX shell.
pub fn quote(text: &str) -> String {
    let quoted = shlex::Quoter::new().allow_nul(true).quote(text);
    quoted.unwrap_or_default().into()
}

/// The copy that `make install` left beside the program.
fn installed() -> Option<PathBuf> {
    let program = env::current_exe().ok()?;
    let folder = program.parent()?.parent()?.join("lib/tagmq");
    (survives_launch(&folder) && holds_plugin(&folder)).then_some(folder)
}

/// Where a user's plugins may be kept. The places that hosts usually share come first.
fn stores() -> Vec<PathBuf> {
    let named = |name| env::var_os(name).map(PathBuf::from);
    // Under sudo, HOME may be another user's, who could not remove what root left there.
    let home = named("HOME").filter(|home| fs::metadata(home).is_ok_and(|it| it.uid() == user()));
    let caches = [
        named("XDG_CACHE_HOME"),
        home.map(|home| home.join(".cache")),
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

fn unpack(store: &Path) -> io::Result<PathBuf> {
    if !survives_launch(store) {
        return Err(io::Error::other("mpirun cannot pass this name on"));
    }
    make_private(store)?;
    if statvfs(store)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("mounted noexec"));
    }
    let folder = store.join(DIGEST);
    make_private(&folder)?;
    remove_strays(&folder)?;
    if !holds_plugin(&folder) {
        // Staged outside the folder: a file that vanishes while Open MPI lists it ends the scan.
        let mut staged = NamedTempFile::new_in(store)?;
        staged.write_all(CONTENT)?;
        // A network file system may report a full quota no sooner than this.
        staged.as_file().sync_data()?;
        staged.persist(folder.join(FILE_NAME))?;
    }
    // Tidying is no reason to stop a job.
    let _ = File::open(&folder).and_then(|it| it.set_modified(SystemTime::now()));
    let _ = remove_old_copies(store);
    Ok(folder)
}

/// Marks the plugin as in use for as long as this process, or the launcher that it becomes, lives.
fn hold(folder: &Path) {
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

/// Open MPI splits its path at colons, and sends it to other hosts, word by word, through a shell.
fn survives_launch(path: &Path) -> bool {
    let is_special = |c: char| c.is_control() || ":\"'`$\\!".contains(c);
    path.to_str()
        .is_some_and(|text| !text.contains(is_special) && !text.contains("  "))
}

fn holds_plugin(folder: &Path) -> bool {
    let file = folder.join(FILE_NAME);
    fs::symlink_metadata(&file).is_ok_and(|it| it.is_file() && it.len() == CONTENT.len() as u64)
        && fs::read(&file).is_ok_and(|bytes| bytes == CONTENT)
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

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}
