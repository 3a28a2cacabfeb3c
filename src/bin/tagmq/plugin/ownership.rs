//! The test that a folder must pass before Open MPI may load code from it.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::ffi::CStr;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use super::file::FILE_NAME;

const GROUP_WRITES: u32 = 0o020;
const ALL_WRITE: u32 = 0o002;
/// In such a folder, an entry can be renamed or removed only by its owner.
const STICKY: u32 = 0o1000;

/// The users and groups that can run code as this user already: root, and whoever can replace
/// this program or the user's home folder. They may also control the plugin.
pub struct Trusted {
    pub users: BTreeSet<u32>,
    groups: BTreeSet<u32>,
    /// Looked up only when needed, as it may take a query to a directory service.
    own_group: LazyCell<Option<u32>>,
}

impl Trusted {
    pub fn here() -> Self {
        let mut trusted = Self {
            users: [0, user()].into(),
            groups: [0].into(),
            own_group: LazyCell::new(own_group),
        };
        let home = home().and_then(|it| it.canonicalize().ok());
        for path in [env::current_exe().ok(), home].iter().flatten() {
            for found in path.ancestors().flat_map(fs::metadata) {
                trusted.users.insert(found.uid());
                if found.mode() & (GROUP_WRITES | STICKY) == GROUP_WRITES {
                    trusted.groups.insert(found.gid());
                }
            }
        }
        trusted
    }

    pub fn groups(&self) -> impl Iterator<Item = u32> {
        self.groups.iter().copied().chain(*self.own_group)
    }

    /// The folder holds the plugin alone, and nobody else can change that.
    pub fn check_folder(&self, folder: &Path) -> io::Result<()> {
        self.check_path(&folder.join(FILE_NAME))?;
        self.check_writers(folder, &fs::metadata(folder)?)?;
        match fs::read_dir(folder)?
            .flatten()
            .find(|it| it.file_name() != FILE_NAME)
        {
            Some(stray) => Err(flaw(&stray.path(), "is no part of tagmq")),
            None => Ok(()),
        }
    }

    /// Nobody else can make the path lead elsewhere.
    pub fn check_path(&self, path: &Path) -> io::Result<()> {
        // This also fails on a loop of links, which the walk below would never leave.
        fs::metadata(path)?;
        for step in Vec::from_iter(path.ancestors()).into_iter().rev() {
            let found = fs::symlink_metadata(step)?;
            if !self.users.contains(&found.uid()) {
                return Err(flaw(step, &format!("belongs to user {}", found.uid())));
            }
            if found.is_symlink() {
                self.check_path(&step.with_file_name(fs::read_link(step)?))?;
            } else if !found.is_dir() || found.mode() & STICKY == 0 {
                self.check_writers(step, &found)?;
            }
        }
        Ok(())
    }

    fn check_writers(&self, path: &Path, found: &Metadata) -> io::Result<()> {
        let group = found.gid();
        if found.mode() & ALL_WRITE != 0 {
            Err(flaw(path, "can be written by all"))
        } else if found.mode() & GROUP_WRITES != 0 && !self.groups().any(|it| it == group) {
            Err(flaw(path, &format!("can be written by group {group}")))
        } else {
            Ok(())
        }
    }
}

/// Fails if anyone could make this path on another host, whatever it is like here.
pub fn check_everywhere(path: &Path) -> io::Result<()> {
    /// NFS, Lustre, GPFS, BeeGFS, CephFS and PanFS, on which every host sees what this one does.
    const SHARED: [u32; 6] = [
        0x6969,
        0x0BD0_0BD0,
        0x4750_4653,
        0x1983_0326,
        0x00C3_6400,
        0xAAD7_AAEA,
    ];
    let is_open = |step: &&Path| {
        fs::metadata(step).is_ok_and(|it| it.mode() & ALL_WRITE != 0)
            && !rustix::fs::statfs(*step).is_ok_and(|it| SHARED.contains(&(it.f_type as u32)))
    };
    // Open MPI loads components from the home folder in any case.
    let home = home().map(|it| it.canonicalize().into_iter().chain([it]));
    let homes = Vec::from_iter(home.into_iter().flatten());
    let real = path.canonicalize()?;
    let steps = [path, &real].into_iter().flat_map(|path| {
        let steps = path.ancestors();
        steps.take_while(|step| !homes.iter().any(|home| home == step))
    });
    match steps.into_iter().find(is_open) {
        Some(step) => Err(flaw(
            step,
            "can be written by all, and other hosts cannot be checked",
        )),
        None => Ok(()),
    }
}

/// Under sudo, `HOME` may be another user's, who could not remove what root left there.
pub fn home() -> Option<PathBuf> {
    let home = env::var_os("HOME").map(PathBuf::from);
    home.filter(|home| fs::metadata(home).is_ok_and(|it| it.uid() == user()))
}

pub fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// The group that many systems give each user alone, together with a umask that lets it write.
fn own_group() -> Option<u32> {
    // SAFETY: each record is null or valid, with terminated names and a terminated list of
    // members, until the next call for its kind. No other code in this program makes such calls.
    unsafe {
        let account = libc::getpwuid(user()).as_ref()?;
        let group = libc::getgrgid(account.pw_gid).as_ref()?;
        let is_user = |name: *mut _| CStr::from_ptr(name) == CStr::from_ptr(account.pw_name);
        let members = (0..).map(|index| *group.gr_mem.add(index));
        let mut members = members.take_while(|name| !name.is_null());
        (is_user(group.gr_name) && members.all(is_user)).then_some(group.gr_gid)
    }
}

fn flaw(path: &Path, what: &str) -> io::Error {
    io::Error::other(format!("{} {what}", path.display()))
}
