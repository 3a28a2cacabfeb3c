//! The check that a program was built for Open MPI.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};

use tagmq::internals::transport::Fault;

use crate::openmpi::{self, OpenMpi};

/// Another MPI's program would start as separate jobs of one rank, and never load the plugin.
pub fn check(program: &OsStr, open_mpi: Option<&OpenMpi>) -> Result<(), Fault> {
    const OTHERS: [&str; 5] = [
        "libmpi.so",
        "libmpich",
        "libmpi_cray",
        "libmpi_gnu",
        "libmpi_intel",
    ];
    let file = which::which(program).unwrap_or_else(|_| Path::new(".").join(program));
    let needed = openmpi::needed_libraries(&file);
    if needed.is_empty() || needed.iter().any(|it| is_ours(it)) {
        return Ok(());
    }
    // It takes several processes, but also sees an MPI that one of those libraries asks for.
    let listing = Command::new("ldd").arg(file).stdin(Stdio::null()).output();
    let listing = listing.map(|output| output.stdout).unwrap_or_default();
    let listing = String::from_utf8_lossy(&listing);
    let libraries = listing.lines().filter_map(|line| {
        let name = line.split_whitespace().next()?.rsplit('/').next()?;
        Some((name, !line.ends_with("not found")))
    });
    if libraries.clone().any(|(name, _)| is_ours(name)) {
        return Ok(());
    }
    // Before 6.0, the standard ABI can only be a wrapper, which may load Open MPI later.
    let has_abi = open_mpi.is_some_and(|it| !it.version.starts_with(['4', '5']));
    for (name, is_found) in libraries {
        let remedy = if OTHERS.iter().any(|it| name.starts_with(it)) {
            "build it again with Open MPI's mpicc, or start it with its own mpirun"
        } else if has_abi && is_found && name.starts_with("libmpi_abi") {
            "put the folder of Open MPI's libmpi_abi first in LD_LIBRARY_PATH"
        } else {
            continue;
        };
        let program = program.display();
        let cause = format!(
            "{program} is linked with {name}, which is another MPI's, such as MPICH or Intel MPI"
        );
        return Err(Fault::new(cause, remedy));
    }
    Ok(())
}

/// MPICH's family numbers its library 12, and Open MPI its own from 40 on.
fn is_ours(library: &str) -> bool {
    let number = library
        .strip_prefix("libmpi.so.")
        .and_then(|it| it.parse().ok());
    library.starts_with("libopen-pal") || number.is_some_and(|number: u32| number >= 40)
}
