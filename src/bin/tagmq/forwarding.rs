//! The variables, other than Open MPI's own, that must reach the ranks on every host.

use std::env;
use std::path::Path;

use tagmq::internals::transport::Fault;

use crate::openmpi::OpenMpi;
use crate::parameters::Parameters;
use crate::plugin::FILE_NAME;

pub const PRELOAD: &str = "LD_PRELOAD";
const LIST: &str = "mca_base_env_list";
/// Where Open MPI gathers the `-x` lines of its parameter files.
const LIST_IN_FILES: &str = "mca_base_env_list_internal";

/// The names of the variables that the fabric libraries read.
pub fn fabric_variables() -> impl Iterator<Item = String> {
    const PREFIXES: [&str; 5] = ["FI_", "UCX_", "PSM", "HFI_", "IPATH_"];
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names.filter(|name| PREFIXES.iter().any(|it| name.starts_with(it)))
}

/// A value for `LD_PRELOAD`. The user's libraries stay in front, as some must be first.
pub fn with_plugin(libraries: &str, plugin: &Path) -> String {
    let theirs = libraries.split([':', ' ']);
    let theirs = theirs.filter(|it| !it.is_empty() && !it.ends_with(FILE_NAME));
    Vec::from_iter(theirs.chain([&*plugin.to_string_lossy()])).join(":")
}

pub fn cannot_preload(place: &str) -> Fault {
    Fault::new(
        format!("{place} sets {PRELOAD}, which must also hold the plugin under this Open MPI"),
        format!("give -x {PRELOAD}=... on the command line instead"),
    )
}

/// mpirun's list of variables to forward, by its MCA name, with these added and a plugin that is
/// to be preloaded. An `-x` would reach one app context only, and no app file.
pub fn list(
    open_mpi: &OpenMpi,
    parameters: &Parameters,
    mut names: Vec<String>,
    plugin: Option<&Path>,
) -> Result<Option<(String, String)>, Fault> {
    // 4.1 refuses the public list beside any `-x`, so there it serves only if it is in use.
    let (list, delimiter) = match !open_mpi.is_4() || parameters.value(LIST).is_some() {
        true => (LIST, parameters.value("mca_base_env_list_delimiter")),
        false => (LIST_IN_FILES, None),
    };
    let delimiter = delimiter.unwrap_or(";");
    let [given, in_files] =
        [list, LIST_IN_FILES].map(|it| parameters.value(it).unwrap_or_default());
    let preloaded = |entry: &str| Some(entry.strip_prefix(PRELOAD)?.strip_prefix('=')?.to_owned());
    if plugin.is_some() && in_files.split(';').any(|it| preloaded(it).is_some()) {
        return Err(cannot_preload("a parameter file"));
    }
    names.extend(plugin.map(|_| PRELOAD.into()));
    if names.is_empty() {
        return Ok(None);
    }
    // 5.0 refuses a name that is listed with two values, and the user's must win.
    for entry in given.split(delimiter).chain(in_files.split(';')) {
        names.retain(|name| entry.split('=').next() != Some(name));
    }
    let given = given.split(delimiter).filter(|it| !it.is_empty());
    names.extend(given.map(|entry| match (preloaded(entry), plugin) {
        (Some(theirs), Some(plugin)) => format!("{PRELOAD}={}", with_plugin(&theirs, plugin)),
        _ => entry.into(),
    }));
    Ok((!names.is_empty()).then(|| (list.into(), names.join(delimiter))))
}
