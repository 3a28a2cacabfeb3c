//! Works out the variables that put a job on tagmq, whatever starts it.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use tagmq::Settings;
use tagmq::internals::settings::value_in_file;
use tagmq::internals::transport::Fault;

use crate::flags;
use crate::forwarding::{self, PRELOAD};
use crate::openmpi::OpenMpi;
use crate::parameters::{self, Assignment, COMPONENT_PATH, PREFIX, Parameters, Place, Source};
use crate::plugin::{self, OtherHosts};

/// Open MPI's names for each variable that tagmq sets. Where two are given, the first wins.
const PML: [&str; 2] = ["ompi_pml", "pml"];
const MTL: [&str; 2] = ["ompi_mtl", "mtl"];

/// A selection is the variables that put a job on tagmq.
pub struct Selection {
    pub parameters: Parameters,
    pub plugin_folder: PathBuf,
    /// By their MCA names.
    pub variables: BTreeMap<String, String>,
}

impl Selection {
    pub fn new(
        open_mpi: Option<&OpenMpi>,
        parameters: Parameters,
        other_hosts: OtherHosts,
    ) -> Result<Self, Fault> {
        parameters.settings()?;
        let is_4 = open_mpi.is_some_and(OpenMpi::is_4);
        // Ranks would refuse it too, but such an mpirun does not always fail when they do.
        if !is_4 && parameters.value("mpi_ft_enable").is_some_and(is_on) {
            return Err(Fault::new(
                "fault tolerance (ULFM) is switched on, and Open MPI gives an MTL no part in it",
                "run without --with-ft and mpi_ft_enable, or use mpirun with --mca pml ob1",
            ));
        }
        let other_hosts = match env::var("SLURM_JOB_NUM_NODES").as_deref() {
            Ok("1") => OtherHosts::Checked,
            _ => other_hosts,
        };
        let mut selection = Self {
            plugin_folder: plugin::folder(other_hosts, parameters.lacks_dlopen)?,
            parameters,
            variables: BTreeMap::new(),
        };

        let monitoring = selection.parameters.value("pml_monitoring_enable");
        let is_monitored = monitoring.is_some_and(is_on);
        selection.force(
            &PML,
            "pml",
            if is_monitored { "cm,monitoring" } else { "cm" },
        )?;
        selection.force(&MTL, "mtl", "tagmq")?;
        if selection.preloaded().is_none() {
            // From 5.0 on, PMIx takes the short name for its own, and complains about what it finds.
            let names = &COMPONENT_PATH[..if is_4 { 3 } else { 2 }];
            selection.force(names, names[names.len() - 1], &selection.component_path())?;
        }
        if let Some((osc, Source::SiteFile)) = selection.parameters.values.get("osc") {
            let osc = with_pt2pt(osc).filter(|_| is_4);
            selection.variables.extend(osc.map(|it| ("osc".into(), it)));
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
        let given = self.parameters.component_path();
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

    /// Adds the settings that would not reach every rank as they are meant: those from tagmq's own
    /// flags or the user's files, and those with capitals in their names or comments in their values.
    pub fn carry_settings(&mut self, assignments: &[Assignment]) -> Result<(), Fault> {
        for (name, (value, source)) in self.parameters.settings()?.1 {
            let is_flag = assignments
                .iter()
                .any(|it| matches!(it.place, Place::Flag) && it.name == name);
            let is_altered = self.parameters.value(&name) != Some(&value);
            let is_fixed = matches!(source, Source::Override(_));
            if !is_fixed && (is_flag || is_altered || source == Source::UserFile) {
                self.variables.insert(name, value);
            }
        }
        Ok(())
    }

    /// Has mpirun pass these variables to every host, and what preloads the plugin.
    pub fn forward(&mut self, open_mpi: &OpenMpi, names: Vec<String>) -> Result<(), Fault> {
        let list = forwarding::list(
            open_mpi,
            &self.parameters,
            names,
            self.preloaded().as_deref(),
        )?;
        self.variables.extend(list);
        Ok(())
    }

    /// The plugin's file, if this Open MPI cannot load it from a folder.
    pub fn preloaded(&self) -> Option<PathBuf> {
        let file = || self.plugin_folder.join(plugin::FILE_NAME);
        self.parameters.lacks_dlopen.then(file)
    }

    pub fn environment(&self) -> impl Iterator<Item = (String, String)> {
        let theirs = env::var(PRELOAD).unwrap_or_default();
        let preload = self
            .preloaded()
            .map(|it| (PRELOAD.into(), forwarding::with_plugin(&theirs, &it)));
        let variables = self.variables.iter();
        let variables = variables.map(|(name, value)| (format!("{PREFIX}{name}"), value.clone()));
        variables.chain(preload)
    }
}

/// Takes pt2pt out of a site's exclusions, such as Debian's. Under 4.1 it may be the only way for
/// a window to span hosts.
fn with_pt2pt(osc: &str) -> Option<String> {
    let excluded = osc.strip_prefix('^')?.split(',').map(str::trim);
    let (pt2pt, others): (Vec<_>, Vec<_>) = excluded.partition(|&it| it == "pt2pt");
    let sign = if others.is_empty() { "" } else { "^" };
    (!pt2pt.is_empty()).then(|| format!("{sign}{}", others.join(",")))
}

fn is_on(value: &str) -> bool {
    let value = value_in_file(value).to_ascii_lowercase();
    !["", "0", "f", "false", "n", "no", "disabled"].contains(&&*value)
}

/// A variable's last value is the one that counts, but a mistake in any of them stops the job.
pub fn check_settings(assignments: &[Assignment]) -> Result<(), Fault> {
    for Assignment { name, value, place } in assignments {
        if matches!(place, Place::Flag) && value.is_empty() {
            return Err(flags::lacks_value(name));
        }
        parameters::apply(&mut Settings::default(), name, value)?;
    }
    Ok(())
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
