//! Finds out whether the `mpirun` on the path can load the plugin.

use std::io;
use std::process::{Command, Stdio};

use tagmq::internals::transport::Fault;

use crate::mca::{COMPONENT_PATH, PREFIX};

pub const BUILT_FOR: &str = env!("TAGMQ_OMPI_VERSION");

pub fn command() -> Command {
    Command::new("mpirun")
}

/// Asking for the version adds a tenth to a small job's time. Only Open MPI before 5.0 has a link
/// to `orterun`, and the plugin itself declines a series older than its own.
pub fn is_plainly_right() -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found =
        std::env::split_paths(&path).find_map(|folder| folder.join("mpirun").canonicalize().ok());
    series(BUILT_FOR) == "4.1" && found.is_some_and(|program| program.ends_with("orterun"))
}

/// Returns mpirun's version if it is of the series that the plugin was built for.
pub fn check() -> Result<String, Fault> {
    let mut mpirun = command();
    // With a component path that lacks Open MPI's own folder, it does not know this option.
    mpirun
        .arg("--version")
        .env_remove(format!("{PREFIX}{COMPONENT_PATH}"));
    let output = mpirun.stdin(Stdio::null()).output();
    let output = output.map_err(|error| cannot_start(&error))?;
    let text = [output.stdout, output.stderr].concat();
    let text = String::from_utf8_lossy(&text);
    let wanted = series(BUILT_FOR);
    let put_first = format!("put the bin folder of Open MPI {wanted} first in PATH");
    let Some(found) = version(&text) else {
        let said = text.lines().find(|line| line.contains(char::is_alphabetic));
        return Err(Fault::new(
            format!(
                "mpirun is not a working Open MPI: asked for its version, it says {:?}",
                said.unwrap_or_default().trim()
            ),
            put_first,
        ));
    };
    if series(found) != wanted {
        return Err(Fault::new(
            format!("mpirun is from Open MPI {found}, but tagmq was built for {BUILT_FOR}"),
            format!("{put_first}, or build tagmq again with MPICC set to the other's mpicc"),
        ));
    }
    Ok(found.into())
}

pub fn cannot_start(error: &io::Error) -> Fault {
    let cause = match error.kind() {
        io::ErrorKind::NotFound => "mpirun was not found in PATH".into(),
        _ => format!("mpirun cannot be started: {error}"),
    };
    let wanted = series(BUILT_FOR);
    Fault::new(
        cause,
        format!("install Open MPI {wanted} (Debian: openmpi-bin), or add its bin folder to PATH"),
    )
}

fn version(text: &str) -> Option<&str> {
    let (_, rest) = ["(Open MPI)", "(OpenRTE)"]
        .iter()
        .find_map(|maker| text.split_once(maker))?;
    rest.split_whitespace().next()
}

/// The first two numbers of a version.
fn series(version: &str) -> &str {
    let end = version.match_indices('.').nth(1);
    end.map_or(version, |(at, _)| &version[..at])
}
