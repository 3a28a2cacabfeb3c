//! The Open MPI whose `mpirun` is first in `PATH`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fs, io};

use object::Object;
use tagmq::internals::layout::{Layout, Stored, UnknownLayout};
use tagmq::internals::transport::Fault;

/// The same in every series so far.
pub const LIBMPI: &str = "libmpi.so.40";

/// An installation of Open MPI is known by its mpirun.
pub struct OpenMpi {
    pub mpirun: PathBuf,
    pub version: String,
}

impl OpenMpi {
    pub fn find() -> Result<Self, Fault> {
        let mpirun = which::which("mpirun").map_err(|_| {
            Fault::new(
                "mpirun was not found in PATH",
                "install Open MPI (Debian: openmpi-bin), or add its bin folder to PATH",
            )
        })?;
        let mut question = Command::new(&mpirun);
        // With a component path that lacks Open MPI's own folder, it does not know this option.
        question.env_remove("OMPI_MCA_mca_base_component_path");
        let output = question.arg("--version").stdin(Stdio::null()).output();
        let output = output.map_err(|error| cannot_start("mpirun", &error))?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let mut makers = ["(Open MPI)", "(OpenRTE)"].iter();
        let version = makers.find_map(|it| text.split_once(it)?.1.split_whitespace().next());
        let cause = match version {
            Some(version) if Stored::of_series(version).is_some() => {
                let version = version.into();
                return Ok(Self { mpirun, version });
            }
            Some(version) => format!("mpirun is from Open MPI {version}"),
            None => {
                let said = text.lines().find(|line| line.contains(char::is_alphabetic));
                let said = said.unwrap_or_default().trim();
                format!("mpirun is not a working Open MPI: asked for its version, it says {said:?}")
            }
        };
        let served = UnknownLayout(String::new()).remedy();
        Err(Fault::new(
            cause,
            format!("{served}, with its bin folder first in PATH"),
        ))
    }

    /// The plugin goes further when it is loaded, and also declines a debug build.
    pub fn layout(&self) -> Result<Layout, Fault> {
        Layout::for_version(&self.version).map_err(|it| Fault::new(it.cause(), it.remedy()))
    }

    pub fn is_4(&self) -> bool {
        self.version.starts_with("4.")
    }

    /// What to give `dlopen`: the copy under mpirun's prefix, or else the system's.
    pub fn library(&self, name: &str) -> PathBuf {
        let program = self.mpirun.canonicalize().unwrap_or_default();
        let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
        let mut files = ["lib", "lib64"]
            .map(|it| prefix.join(it).join(name))
            .into_iter();
        files.find(|file| file.exists()).unwrap_or(name.into())
    }

    /// The library that reads parameter files and loads plugins. Its number differs between series
    /// and between distributions, so `ompi_info` is asked which one it needs.
    pub fn libopen_pal(&self) -> Option<PathBuf> {
        let tool = self.mpirun.canonicalize().ok()?.with_file_name("ompi_info");
        let bytes = fs::read(tool).ok()?;
        let file = object::File::parse(&*bytes).ok()?;
        let mut names = file.import_libraries().ok()?.flatten();
        let name = names.find(|it| it.name().starts_with(b"libopen-pal"))?;
        Some(self.library(&String::from_utf8_lossy(name.name())))
    }
}

/// Another MPI's program would start as separate jobs of one rank, and never load the plugin.
pub fn check_linkage(program: &OsStr, open_mpi: Option<&OpenMpi>) -> Result<(), Fault> {
    const OTHERS: [&str; 5] = [
        "libmpi.so",
        "libmpich",
        "libmpi_cray",
        "libmpi_gnu",
        "libmpi_intel",
    ];
    let file = which::which(program).unwrap_or_else(|_| Path::new(".").join(program));
    // It also sees an MPI that only one of the program's libraries asks for.
    let listing = Command::new("ldd").arg(file).stdin(Stdio::null()).output();
    let listing = listing.map(|output| output.stdout).unwrap_or_default();
    let listing = String::from_utf8_lossy(&listing);
    let libraries = listing.lines().filter_map(|line| {
        let name = line.split_whitespace().next()?.rsplit('/').next()?;
        Some((name, !line.ends_with("not found")))
    });
    // MPICH's family numbers its library 12, and Open MPI its own from 40 on.
    let is_ours = |name: &str| {
        let number = name
            .strip_prefix("libmpi.so.")
            .and_then(|it| it.parse().ok());
        name.starts_with("libopen-pal") || number.is_some_and(|number: u32| number >= 40)
    };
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

pub fn cannot_start(program: &str, error: &io::Error) -> Fault {
    let cause = match error.kind() {
        io::ErrorKind::NotFound => format!("{program} was not found in PATH"),
        _ => format!("{program} cannot be started: {error}"),
    };
    Fault::new(cause, "install it, or add its folder to PATH")
}
