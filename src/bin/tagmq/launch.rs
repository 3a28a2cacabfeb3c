//! The mpirun command of `tagmq run`.

use std::env;
use std::ffi::OsString;
use std::process::Command;

use tagmq::internals::transport::Fault;

use crate::forwarding;
use crate::linkage;
use crate::options::Options;
use crate::parameters::{Assignment, Parameters, Place};
use crate::plugin::{self, OtherHosts};
use crate::selection::{self, Selection};

/// Signs of a scheduler, which starts Open MPI's daemons without a shell.
const SCHEDULERS: &str =
    "SLURM_JOBID PBS_JOBID LSB_JOBID PE_HOSTFILE LOADL_STEP_ID BASIL_RESERVATION_ID";

/// `mpirun ARGUMENTS`, on tagmq.
pub fn mpirun(mut arguments: Vec<OsString>) -> Result<Command, Fault> {
    let options = Options::read(&arguments);
    for Assignment { name, value, place } in &options.assignments {
        match place {
            Place::Argument(_) => selection::check_layer("the command line", name, value, true)?,
            Place::AppFile(file) => selection::check_layer(file, name, value, false)?,
            Place::Flag => {}
        }
    }
    selection::check_settings(&options.assignments)?;
    let (open_mpi, parameters) = Parameters::survey(&options.assignments);
    let open_mpi = &open_mpi?;
    open_mpi.layout()?;
    let (agent, daemon) = match open_mpi.is_4() {
        true => ("OMPI_MCA_orte_launch_agent", "orted"),
        false => ("PRTE_MCA_prte_launch_agent", "prted"),
    };
    let is_taken = options.has_launch_agent
        || parameters.value("orte_launch_agent").is_some()
        || SCHEDULERS
            .split(' ')
            .chain([agent])
            .any(|it| env::var_os(it).is_some());
    let other_hosts = match is_taken {
        true => OtherHosts::Unchecked,
        false => OtherHosts::Checked,
    };
    let mut selection = Selection::new(Some(open_mpi), parameters, other_hosts)?;
    for program in &options.programs {
        linkage::check(program, Some(open_mpi))?;
    }
    selection.carry_settings(&options.assignments)?;
    selection.forward(open_mpi, forwarding::fabric_variables().collect())?;
    if let Some(plugin) = selection.preloaded() {
        for Assignment { value, place, .. } in &options.preloads {
            match place {
                Place::AppFile(file) => return Err(forwarding::cannot_preload(file)),
                _ => rewrite(
                    &mut arguments,
                    place,
                    value,
                    &forwarding::with_plugin(value, &plugin),
                ),
            }
        }
    }

    // An option would win over our variable.
    for Assignment { name, value, place } in &options.assignments {
        if let Some(ours) = selection.variables.get(name) {
            rewrite(&mut arguments, place, value, ours);
        }
    }
    for &at in options.flag_words.iter().rev() {
        arguments.remove(at);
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

    if !is_taken {
        // Each host that is reached by ssh makes sure of the plugin before Open MPI's daemon starts.
        let script = plugin::host_script(&selection.plugin_folder);
        command.env(
            agent,
            format!("{} ; {daemon}", plugin::for_login_shell(&script)),
        );
    }
    Ok(command)
}

/// Replaces the value that an argument ends in.
fn rewrite(arguments: &mut [OsString], place: &Place, theirs: &str, ours: &str) {
    if let &Place::Argument(at) = place {
        let word = arguments[at].to_string_lossy();
        arguments[at] = format!("{}{ours}", &word[..word.len() - theirs.len()]).into();
    }
}
