//! Puts the plugin that this program carries where Open MPI can load it.

use std::fs::{self, DirBuilder, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, process};

use rustix::fs::{StatVfsMountFlags, statvfs};
use tagmq::internals::transport::{Fault, WorkerId};

pub const FILE_NAME: &str = "mca_mtl_tagmq.so";
const CONTENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/mca_mtl_tagmq.so"));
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
            Ok(folder) => return Ok(folder),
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

pub fn print() -> Result<(), Fault> {
    let mut output = io::stdout();
    let written = output.write_all(CONTENT).and_then(|()| output.flush());
    written.map_err(|error| {
        let cause = format!("cannot write the plugin: {error}");
        Fault::new(cause, "make room for it, or choose another place")
    })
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
        let staged = store.join(format!("{}.{:x}", process::id(), WorkerId::random().0));
        let placed = write(&staged).and_then(|()| fs::rename(&staged, folder.join(FILE_NAME)));
        placed.inspect_err(|_| drop(fs::remove_file(&staged)))?;
    }
    Ok(folder)
}

/// Open MPI splits its path at colons, and sends it to other hosts, word by word, through a shell.
pub fn survives_launch(path: &Path) -> bool {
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

fn write(file: &Path) -> io::Result<()> {
    let mut options = OpenOptions::new();
    let mut file = options
        .write(true)
        .create_new(true)
        .mode(PRIVATE)
        .open(file)?;
    file.write_all(CONTENT)?;
    // A network file system may report a full quota no sooner than this.
    file.sync_data()
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}
