//! Puts the plugin that this program carries where Open MPI can load it.

mod cache;
mod file;
mod other_hosts;
mod ownership;

use std::path::{Path, PathBuf};
use std::{env, io};

use tagmq::internals::transport::Fault;

use self::file::DIGEST;
pub use self::file::{CONTENT, FILE_NAME, holds_plugin};
pub use self::other_hosts::{for_login_shell, host_script, quote};
use self::ownership::Trusted;

/// What the launcher can do about a job's other hosts, which look in a folder of the same name.
#[derive(Clone, Copy, PartialEq)]
pub enum OtherHosts {
    /// Each runs `host_script` first, or there are none.
    Checked,
    Unchecked,
}

/// Returns a folder that holds the plugin alone, unpacking it first if need be.
pub fn folder(other_hosts: OtherHosts, is_preloaded: bool) -> Result<PathBuf, Fault> {
    // The linker splits its list at spaces.
    let survives_launch = |path: &Path| {
        survives_launch(path) && !(is_preloaded && path.to_string_lossy().contains(' '))
    };
    let trusted = Trusted::here();
    if let Some(folder) = installed().filter(|it| survives_launch(it) && holds_plugin(it)) {
        return match trusted.check_folder(&folder) {
            Ok(()) => Ok(folder),
            Err(flaw) => Err(Fault::new(
                format!(
                    "the plugin in {} must not be loaded: {flaw}",
                    folder.display()
                ),
                "mend that with chown, chmod or rm, or move the program to a folder of its own",
            )),
        };
    }
    let unpack = |store: &Path| {
        if !survives_launch(store) {
            return Err(io::Error::other(
                "this name cannot be passed on to the ranks",
            ));
        }
        let base = cache::make_base(store, &trusted)?;
        if other_hosts == OtherHosts::Unchecked {
            ownership::check_everywhere(base)?;
        }
        cache::unpack(store, &trusted)
    };
    let mut failures = Vec::new();
    for store in cache::stores() {
        match unpack(&store) {
            Ok(folder) => {
                cache::hold(&folder);
                return Ok(folder);
            }
            Err(error) => failures.push(format!("{}: {error}", store.display())),
        }
    }
    Err(Fault::new(
        format!("the plugin has no place to go ({})", failures.join("; ")),
        "set XDG_CACHE_HOME to a folder that only you can change, and that is not mounted noexec",
    ))
}

/// On another host, makes sure of the folder that was chosen on the job's first.
pub fn replicate(folder: &Path) -> Result<(), Fault> {
    let trusted = Trusted::here();
    let outcome = match folder.parent().filter(|_| folder.ends_with(DIGEST)) {
        // Every host may see this same folder, so one that is right is not written to.
        Some(_) if trusted.check_folder(folder).is_ok() && holds_plugin(folder) => Ok(()),
        Some(store) => {
            cache::make_base(store, &trusted).and_then(|_| cache::unpack(store, &trusted).map(drop))
        }
        None => trusted.check_folder(folder),
    };
    outcome.map_err(|error| {
        let system = rustix::system::uname();
        let (host, folder) = (system.nodename().to_string_lossy(), folder.display());
        Fault::new(
            format!("the host {host} cannot use the plugin in {folder}: {error}"),
            "install the same tagmq on every host, or set XDG_CACHE_HOME to a folder of yours \
             that they share",
        )
    })
}

/// Where `make install` leaves a copy, beside the program.
fn installed() -> Option<PathBuf> {
    let program = env::current_exe().ok()?;
    Some(program.parent()?.parent()?.join("lib/tagmq"))
}

/// Open MPI splits its path at colons, and sends it to other hosts, word by word, through a shell.
fn survives_launch(path: &Path) -> bool {
    let is_special = |c: char| c.is_control() || ":\"'`$\\!".contains(c);
    path.to_str()
        .is_some_and(|text| !text.contains(is_special) && !text.contains("  "))
}
