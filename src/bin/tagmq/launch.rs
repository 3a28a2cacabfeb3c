//! Works out the variables that put a job on tagmq, and the mpirun command that carries them.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use tagmq::Settings;
use tagmq::internals::transport::Fault;

use crate::mca::{self, COMPONENT_PATH, Configuration, FILE_EXPORTS};
use crate::{choices, mpirun, plugin};

/// The frameworks that must choose one component, and that component.
const FORCED: [(&str, &str); 2] = [("pml", "cm"), ("mtl", "tagmq")];
/// How the variables of the fabric libraries start.
const FABRIC_PREFIXES: [&str; 3] = ["FI_", "UCX_", "PSM"];
/// Signs of a scheduler, which starts Open MPI's daemons without a shell.
const SCHEDULERS: [&str; 6] = [
    "SLURM_JOBID",
    "PBS_JOBID",
    "LSB_JOBID",
    "PE_HOSTFILE",
    "LOADL_STEP_ID",
    "BASIL_RESERVATION_ID",
];

pub struct Launch {
    arguments: Vec<OsString>,
    configuration: Configuration,
    plugin_folder: PathBuf,
    environment: BTreeMap<String, String>,
}

impl Launch {
    pub fn new(arguments: Vec<OsString>) -> Result<Self, Fault> {
        let mut launch = Self {
            configuration: Configuration::read(&arguments),
            arguments,
            plugin_folder: plugin::folder()?,
            environment: BTreeMap::new(),
        };
        launch.check_arguments()?;
        launch.check_overriding_files()?;
        choices::read(&launch.configuration)?;

        launch.force(COMPONENT_PATH, &launch.component_path());
        for (framework, component) in FORCED {
            launch.force(framework, component);
        }
        if !cfg!(ompi5) && !launch.configuration.user.contains_key("osc") {
            // Debian's default excludes pt2pt too, the only way for a window to span hosts.
            launch.set("osc", "^ucx");
        }
        Ok(launch)
    }

    /// The variables, as commands for a POSIX shell.
    pub fn exports(&self) -> String {
        let line = |(name, value): (&String, &String)| format!("export {name}={}\n", quote(value));
        self.environment.iter().map(line).collect()
    }

    pub fn into_mpirun(mut self) -> Result<Command, Fault> {
        if !mpirun::is_plainly_right() {
            mpirun::check()?;
        }
        self.carry_settings();
        self.carry_fabric_variables();
        self.prepare_other_hosts();
        let mut command = mpirun::command();
        command.args(self.arguments).envs(self.environment);
        Ok(command)
    }

    fn check_arguments(&mut self) -> Result<(), Fault> {
        for assignment in mca::assignments(&self.arguments) {
            let (name, value) = (&assignment.name, &assignment.value);
            if forced(name).is_some_and(|component| !mca::allows(value, component)) {
                return Err(conflict("the command line", name, value));
            }
            if let Some(proper) = choices::apply(&mut Settings::default(), name, value)? {
                assignment.rewrite(&mut self.arguments, &proper, value);
            }
        }
        Ok(())
    }

    /// What these files say cannot be narrowed, so it must be exactly what tagmq needs.
    fn check_overriding_files(&self) -> Result<(), Fault> {
        for (file, variables) in mca::overriding_files(&self.arguments) {
            for (name, value) in variables {
                if forced(&name).is_some_and(|component| component != value) {
                    return Err(conflict(&file.to_string_lossy(), &name, &value));
                }
                choices::apply(&mut Settings::default(), &name, &value)?;
            }
        }
        Ok(())
    }

    fn component_path(&self) -> String {
        const SYSTEM: &str = "SYS_DEFAULT";
        let ours = self.plugin_folder.to_string_lossy();
        let given = self.value(COMPONENT_PATH);
        let given = given.as_deref().unwrap_or("SYS_DEFAULT:USER_DEFAULT");
        // Open MPI stops searching at the first folder that is missing.
        let exists = |folder: &str| folder.ends_with("_DEFAULT") || Path::new(folder).is_dir();
        let others = given.split(':').filter(|&it| it != ours && exists(it));
        let mut folders = Vec::from_iter(others);
        if !folders.contains(&SYSTEM) {
            folders.push(SYSTEM);
        }
        // The first plugin of a name wins. Coming second where that is safe, ours lets a host
        // that cannot see it get far enough for Open MPI to name the host and the component.
        let rival = Path::new(env!("TAGMQ_OMPI_PKGLIBDIR")).join(plugin::FILE_NAME);
        folders.insert(usize::from(folders[0] == SYSTEM && !rival.exists()), &ours);
        folders.join(":")
    }

    /// mpirun passes on its environment's MCA variables, but not those in the user's files.
    fn carry_settings(&mut self) {
        for (name, value) in self.configuration.user.clone() {
            if let Ok(Some(proper)) = choices::apply(&mut Settings::default(), &name, &value) {
                self.set(&proper, &value);
            }
        }
    }

    /// Adding `-x` would reach one app context only, and no app file.
    fn carry_fabric_variables(&mut self) {
        let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let is_fabric = |name: &String| FABRIC_PREFIXES.iter().any(|it| name.starts_with(it));
        let mut names = Vec::from_iter(names.filter(is_fabric));
        if names.is_empty() {
            return;
        }
        // 4.1 refuses the public list beside any `-x`, so there it serves only if it is in use.
        const PUBLIC_LIST: &str = "mca_base_env_list";
        let (list, delimiter) = match cfg!(ompi5) || self.value(PUBLIC_LIST).is_some() {
            true => (PUBLIC_LIST, self.value("mca_base_env_list_delimiter")),
            false => (FILE_EXPORTS, None),
        };
        let delimiter = delimiter.as_deref().unwrap_or(";");
        // 5.0 refuses a name that is listed with two values, and the user's must win.
        let [given, in_files] = [list, FILE_EXPORTS].map(|it| self.value(it).unwrap_or_default());
        let entries = given.split(delimiter).chain(in_files.split(';'));
        for (assigned, _) in entries.filter_map(|entry| entry.split_once('=')) {
            names.retain(|name| name != assigned);
        }
        names.extend(Some(given).filter(|given| !given.is_empty()));
        self.force(list, &names.join(delimiter));
    }

    /// Has each host that is reached by ssh unpack the plugin before Open MPI's daemon starts.
    fn prepare_other_hosts(&mut self) {
        let (prefix, name, daemon) = match cfg!(ompi5) {
            true => ("PRTE_MCA_", "prte_launch_agent", "prted"),
            false => (mca::PREFIX, "orte_launch_agent", "orted"),
        };
        let variable = format!("{prefix}{name}");
        let mut words = self.arguments.iter().filter_map(|word| word.to_str());
        let is_taken = words.any(|word| word == name || word.ends_with("-launch-agent"))
            || self.configuration.value(name).is_some()
            || env::var_os(&variable).is_some()
            || SCHEDULERS.iter().any(|sign| env::var_os(sign).is_some());
        let program = env::current_exe().ok();
        let Some(program) = program.filter(|path| plugin::survives_launch(path) && !is_taken)
        else {
            return;
        };
        let agent = format!("{} ; {daemon}", host_script(&program, &self.plugin_folder));
        self.environment.insert(variable, agent);
    }

    /// The value that Open MPI would see.
    fn value(&self, name: &str) -> Option<String> {
        let mut assignments = mca::assignments(&self.arguments).into_iter();
        let given = assignments.find(|it| mca::canonical(&it.name) == name);
        let configured = || self.configuration.value(name).map(String::from);
        given.map(|it| it.value).or_else(configured)
    }

    fn set(&mut self, name: &str, value: &str) {
        let variable = format!("{}{name}", mca::PREFIX);
        self.environment.insert(variable, value.into());
    }

    /// Sets a variable under each name in use for it, and in the arguments, which would win.
    fn force(&mut self, name: &str, value: &str) {
        let mut names = Vec::from_iter(self.configuration.user.keys().cloned());
        // The long name wins over the others, which PMIx reads too.
        let is_enough = cfg!(ompi5) && name == COMPONENT_PATH;
        names.retain(|given| mca::canonical(given) == name && !is_enough);
        names.push(name.into());
        for name in names {
            self.set(&name, value);
        }
        for assignment in mca::assignments(&self.arguments) {
            if mca::canonical(&assignment.name) == name {
                let name = if is_enough { name } else { &assignment.name };
                assignment.rewrite(&mut self.arguments, name, value);
            }
        }
    }
}

fn forced(name: &str) -> Option<&'static str> {
    let found = FORCED.iter().find(|(it, _)| *it == mca::canonical(name));
    found.map(|&(_, component)| component)
}

fn conflict(place: &str, name: &str, value: &str) -> Fault {
    Fault::new(
        format!("{place} sets {name} to {value:?}, but tagmq runs only as pml cm with mtl tagmq"),
        "remove that, or use plain mpirun for another layer",
    )
}

/// For any login shell, csh included. Open MPI also passes it between double quotes, so it has
/// none of those and no dollar sign.
fn host_script(program: &Path, folder: &Path) -> String {
    let complaint = quote(&format!(
        "tagmq: the host @HOST@ cannot see the plugin in {}; install tagmq there as {}, \
         or set XDG_CACHE_HOME to a folder that all hosts share",
        folder.display(),
        program.display(),
    ));
    let give_up = quote(&format!(
        "uname -n | xargs -I @HOST@ echo {complaint} >&2; exit 1"
    ));
    let file = folder.join(plugin::FILE_NAME);
    let [program, folder, file] = [program, folder, &file].map(|it| quote(&it.to_string_lossy()));
    format!(
        "test -x {program} && {program} unpack {folder} ; test -r {file} || exec sh -c {give_up}"
    )
}

fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
