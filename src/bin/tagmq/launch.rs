//! Works out the variables that put a job on tagmq, and the mpirun command that carries them.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use tagmq::Settings;
use tagmq::internals::transport::Fault;

use crate::openmpi::{self, OpenMpi};
use crate::options::{Assignment, Options, Place};
use crate::parameters::{self, PREFIX, Parameters, Source};
use crate::plugin;

/// Open MPI's names for each variable that tagmq sets. Where two are given, the first wins.
const PML: [&str; 2] = ["ompi_pml", "pml"];
const MTL: [&str; 2] = ["ompi_mtl", "mtl"];
const COMPONENT_PATH: [&str; 3] = [
    "mca_component_path",
    "opal_mca_base_component_path",
    "mca_base_component_path",
];
/// Signs of a scheduler, which starts Open MPI's daemons without a shell.
const SCHEDULERS: &str =
    "SLURM_JOBID PBS_JOBID LSB_JOBID PE_HOSTFILE LOADL_STEP_ID BASIL_RESERVATION_ID";

/// The variables that select tagmq, whatever starts the job.
pub struct Selection {
    pub parameters: Parameters,
    pub plugin_folder: PathBuf,
    /// By their MCA names.
    variables: BTreeMap<String, String>,
}

impl Selection {
    pub fn new(open_mpi: Option<&OpenMpi>, assignments: &[Assignment]) -> Result<Self, Fault> {
        let parameters = Parameters::read(open_mpi, assignments);
        if let Some(OpenMpi { mpirun, .. }) = open_mpi.filter(|_| parameters.lacks_dlopen) {
            return Err(Fault::new(
                format!(
                    "the Open MPI of {} was built with --disable-dlopen, as PyPI's is, \
                     and can load no plugin",
                    mpirun.display()
                ),
                "use another, such as conda-forge's or your system's, and put it first in PATH",
            ));
        }
        for Assignment { name, value, .. } in assignments {
            parameters::apply(&mut Settings::default(), name, value)?;
        }
        parameters.settings()?;
        let mut selection = Self {
            parameters,
            plugin_folder: plugin::folder()?,
            variables: BTreeMap::new(),
        };

        let monitoring = selection.parameters.value("pml_monitoring_enable");
        let is_monitored = monitoring.is_some_and(|level| !["", "0"].contains(&level));
        selection.force(
            &PML,
            "pml",
            if is_monitored { "cm,monitoring" } else { "cm" },
        )?;
        selection.force(&MTL, "mtl", "tagmq")?;
        // Under 5.0, PMIx takes the short name for its own, and complains about what it finds.
        let is_4 = open_mpi.is_some_and(OpenMpi::is_4);
        let names = &COMPONENT_PATH[..if is_4 { 3 } else { 2 }];
        selection.force(names, names[names.len() - 1], &selection.component_path())?;
        let osc = selection.parameters.values.get("osc");
        if is_4 && matches!(osc, None | Some((_, Source::SiteFile))) {
            // Debian's default excludes pt2pt too, the only way for a window to span hosts.
            selection.variables.insert("osc".into(), "^ucx".into());
        }
        Ok(selection)
    }

    /// Sets a variable under its usual name, and under each other that is in use.
    fn force(&mut self, names: &[&str], usual: &str, value: &str) -> Result<(), Fault> {
        for &name in names {
            match self.parameters.values.get(name) {
                Some((fixed, Source::Override(file))) if layer(name).is_some() => {
                    check_layer(file, name, fixed, false)?;
                }
                None if name != usual => {}
                _ => drop(self.variables.insert(name.into(), value.into())),
            }
        }
        Ok(())
    }

    fn component_path(&self) -> String {
        const SYSTEM: &str = "SYS_DEFAULT";
        let ours = self.plugin_folder.to_string_lossy();
        let given = COMPONENT_PATH
            .iter()
            .filter_map(|it| self.parameters.values.get(*it));
        let given = given.min_by_key(|(_, source)| *source != Source::Given);
        let given = given.map_or("SYS_DEFAULT:USER_DEFAULT", |(path, _)| path);
        // Open MPI stops searching at the first folder that is missing.
        let exists = |folder: &str| folder.ends_with("_DEFAULT") || Path::new(folder).is_dir();
        let mut folders = Vec::from_iter(given.split(':').filter(|&it| it != ours && exists(it)));
        if !folders.contains(&SYSTEM) {
            folders.push(SYSTEM);
        }
        // The first plugin of a name wins. Coming second where that is safe, ours lets a host
        // that cannot see it get far enough for Open MPI to name the host and the component.
        let rival = self.parameters.components.join(plugin::FILE_NAME);
        folders.insert(usize::from(folders[0] == SYSTEM && !rival.exists()), &ours);
        folders.join(":")
    }

    /// Adds the settings that would not reach every rank by themselves: those with capitals in
    /// their names and, unless the launcher forwards them, those in the user's files.
    pub fn carry_settings(&mut self, forwards_files: bool) -> Result<(), Fault> {
        for (name, (value, source)) in self.parameters.settings()?.1 {
            let is_stranded = source == Source::UserFile && !forwards_files;
            if is_stranded || self.parameters.value(&name).is_none() {
                self.variables.insert(name, value);
            }
        }
        Ok(())
    }

    pub fn environment(&self) -> impl Iterator<Item = (String, &str)> {
        let variables = self.variables.iter();
        variables.map(|(name, value)| (format!("{PREFIX}{name}"), value.as_str()))
    }
}

/// `mpirun ARGUMENTS`, on tagmq.
pub fn mpirun(open_mpi: &OpenMpi, mut arguments: Vec<OsString>) -> Result<Command, Fault> {
    open_mpi.layout()?;
    let options = Options::read(&arguments);
    for Assignment { name, value, place } in &options.assignments {
        match place {
            Place::Argument(_) => check_layer("the command line", name, value, true)?,
            Place::AppFile(file) => check_layer(file, name, value, false)?,
        }
    }
    let mut selection = Selection::new(Some(open_mpi), &options.assignments)?;
    for program in &options.programs {
        openmpi::check_linkage(program)?;
    }
    selection.carry_settings(!open_mpi.is_4())?;
    let list = fabric_list(open_mpi, &selection.parameters);
    selection.variables.extend(list);

    // An option would win over our variable.
    for Assignment { name, value, place } in &options.assignments {
        if let (Some(ours), &Place::Argument(at)) = (selection.variables.get(name), place) {
            let word = arguments[at].to_string_lossy();
            arguments[at] = format!("{}{ours}", &word[..word.len() - value.len()]).into();
        }
    }
    let mut command = Command::new(&open_mpi.mpirun);
    // mpirun also obeys a --mca among the program's arguments, unless it has one of its own.
    for name in ["pml", "mtl"] {
        let is_option = options.assignments.iter().any(|it| it.name == name);
        if let Some(ours) = selection.variables.get(name).filter(|_| !is_option) {
            command.args(["--mca", name, ours]);
        }
    }
    command.args(arguments).envs(selection.environment());

    // Has each host that is reached by ssh unpack the plugin before Open MPI's daemon starts.
    let (agent, daemon) = match open_mpi.is_4() {
        true => ("OMPI_MCA_orte_launch_agent", "orted"),
        false => ("PRTE_MCA_prte_launch_agent", "prted"),
    };
    let is_taken = options.has_launch_agent
        || selection.parameters.value("orte_launch_agent").is_some()
        || SCHEDULERS
            .split(' ')
            .chain([agent])
            .any(|it| env::var_os(it).is_some());
    if let Some(script) = plugin::host_script(&selection.plugin_folder).filter(|_| !is_taken) {
        command.env(agent, format!("{script} ; {daemon}"));
    }
    Ok(command)
}

/// The names of the variables that the fabric libraries read.
pub fn fabric_variables() -> impl Iterator<Item = String> {
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names.filter(|name| {
        ["FI_", "UCX_", "PSM", "HFI_", "IPATH_"]
            .iter()
            .any(|it| name.starts_with(it))
    })
}

/// mpirun's list of variables to forward, with the fabrics' added. An `-x` would reach one app
/// context only, and no app file.
fn fabric_list(open_mpi: &OpenMpi, parameters: &Parameters) -> Option<(String, String)> {
    const PUBLIC: &str = "mca_base_env_list";
    // Where Open MPI gathers the `-x` lines of its parameter files.
    const IN_FILES: &str = "mca_base_env_list_internal";
    let mut names = Vec::from_iter(fabric_variables());
    // 4.1 refuses the public list beside any `-x`, so there it serves only if it is in use.
    let (list, delimiter) = match !open_mpi.is_4() || parameters.value(PUBLIC).is_some() {
        true => (PUBLIC, parameters.value("mca_base_env_list_delimiter")),
        false => (IN_FILES, None),
    };
    let delimiter = delimiter.unwrap_or(";");
    // 5.0 refuses a name that is listed with two values, and the user's must win.
    let [given, in_files] = [list, IN_FILES].map(|it| parameters.value(it).unwrap_or_default());
    let entries = given.split(delimiter).chain(in_files.split(';'));
    for (assigned, _) in entries.filter_map(|entry| entry.split_once('=')) {
        names.retain(|name| name != assigned);
    }
    names.first()?;
    names.extend((!given.is_empty()).then(|| given.into()));
    Some((list.into(), names.join(delimiter)))
}

/// The component that this variable must select, if it selects a layer.
fn layer(name: &str) -> Option<&'static str> {
    let layers = [(PML, "cm"), (MTL, "tagmq")];
    layers
        .into_iter()
        .find_map(|(names, component)| names.contains(&name).then_some(component))
}

/// A selection that cannot be narrowed must name nothing that could take tagmq's place.
pub fn check_layer(place: &str, name: &str, value: &str, can_narrow: bool) -> Result<(), Fault> {
    let is_fit = |component| match can_narrow {
        true => parameters::allows(value, component),
        false => value
            .split(',')
            .filter(|&it| it != "monitoring")
            .eq([component]),
    };
    if layer(name).is_none_or(is_fit) {
        return Ok(());
    }
    Err(Fault::new(
        format!("{place} sets {name} to {value:?}, but tagmq runs only as pml cm with mtl tagmq"),
        "remove that, or use plain mpirun or srun for another layer",
    ))
}
