//! `tagmq srun`, and the check that Slurm has not started a launcher as each of its tasks.

use std::borrow::Cow;
use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::{self, Command};

use tagmq::Settings;
use tagmq::internals::transport::Fault;

use crate::flags;
use crate::forwarding::{self, PRELOAD};
use crate::linkage;
use crate::parameters::{self, Assignment, PREFIX, Parameters};
use crate::plugin::{self, OtherHosts, quote};
use crate::selection::{self, Selection};

/// srun's options that take no value, or only one that is attached. All others take the next word.
const LONG_FLAGS: &str = "bcast compress consolidate-segments contiguous disable-status exact \
    exclusive external-launcher help hold immediate interactive kill-on-bad-exit label multi-prog \
    nice no-allocate no-kill oom-kill-step overcommit overlap oversubscribe preserve-env propagate \
    pty quiet quit-on-interrupt reboot resv-ports send-libs spread-job spread-segments stepmgr \
    test-only unbuffered usage use-min-nodes verbose version wait-for-children x11";
const SHORT_FLAGS: &str = "EhHIkKlOQsuvVXZ";

/// `srun -n 4 tagmq run ./program` would be four jobs. A shell under `srun --pty` has the same
/// variables, but there the task is the shell.
pub fn check_not_a_task(action: &str) -> Result<(), Fault> {
    let number = |name| env::var(name).ok()?.parse::<u32>().ok();
    match number("SLURM_STEP_NUM_TASKS") {
        Some(tasks @ 2..) if number("SLURM_TASK_PID") == Some(process::id()) => Err(Fault::new(
            format!("srun has started `tagmq {action}` {tasks} times, as {tasks} separate jobs"),
            match action {
                "bench" => "type `tagmq bench` without srun, under salloc or sbatch".into(),
                _ => format!("type `tagmq srun -n {tasks} PROGRAM` instead"),
            },
        )),
        _ => Ok(()),
    }
}

/// `srun ARGUMENTS`, on tagmq.
pub fn srun(arguments: &[OsString]) -> Result<Command, Fault> {
    // A colon parts the components of a heterogeneous job.
    let mut components = Vec::from_iter(arguments.split(|word| word == ":").map(Component::read));
    let flags = Vec::from_iter(components.iter_mut().flat_map(|it| it.flags.drain(..)));
    selection::check_settings(&flags)?;
    let other_hosts = match components.iter().all(Component::is_plain) {
        true => OtherHosts::Checked,
        false => OtherHosts::Unchecked,
    };
    // Some sites have no mpirun.
    let (open_mpi, parameters) = Parameters::survey(&flags);
    let open_mpi = open_mpi.ok();
    let mut selection = Selection::new(open_mpi.as_ref(), parameters, other_hosts)?;
    selection.carry_settings(&flags)?;
    let mut command = Command::new("srun");
    // The shell that checks the plugin must not have loaded it already.
    let is_early = |name: &str| name == PRELOAD && other_hosts == OtherHosts::Checked;
    let variables = Vec::from_iter(selection.environment().filter(|it| !is_early(&it.0)));
    command.envs(variables.clone());
    if !env::var("SLURM_MPI_TYPE").is_ok_and(|it| it.starts_with("pmix")) {
        // The user's own option comes later, and wins.
        command.arg("--mpi=pmix");
    }
    let mut exports = ["SRUN_EXPORT_ENV", "SLURM_EXPORT_ENV"]
        .iter()
        .find_map(|it| env::var(it).ok());
    for (index, component) in components.iter().enumerate() {
        exports = component.value("export").or(exports);
        command.args((index > 0).then_some(":"));
        let task = component.task();
        if let Some(program) = task.first() {
            linkage::check(program, open_mpi.as_ref())?;
        }
        let is_checked = component.is_plain() && !task.is_empty();
        let name = is_checked
            .then(|| component.default_name(&task[0]))
            .flatten();
        command.args(name.iter().flat_map(|name| ["--job-name", name]));
        command.args(&component.options);
        if let Some(list) = &exports {
            command.arg(format!("--export={}", with_ours(list, &variables)?));
        }
        match is_checked {
            true => command.args(checked_task(&selection, name.is_some(), task)),
            false => command.args(component.rest),
        };
    }
    Ok(command)
}

/// A component is one program of a step, with its options.
#[derive(Default)]
struct Component<'a> {
    /// srun's own.
    options: Vec<&'a OsString>,
    long_options: Vec<(String, String)>,
    flags: Vec<Assignment>,
    /// What follows the options.
    rest: &'a [OsString],
}

impl<'a> Component<'a> {
    fn read(mut words: &'a [OsString]) -> Self {
        let mut component = Self::default();
        let is_option = |word: &Cow<'_, str>| word.starts_with('-') && word != "--";
        while let Some(option) = words
            .first()
            .map(|it| it.to_string_lossy())
            .filter(is_option)
        {
            if let Some((flag, len)) = flags::read(words) {
                component.flags.push(flag);
                words = &words[len..];
                continue;
            }
            let has_value = match option.strip_prefix("--") {
                Some(long) => {
                    let is_flag = LONG_FLAGS.split(' ').any(|it| it.starts_with(long));
                    let next = words
                        .get(1)
                        .filter(|_| !is_flag)
                        .map(|it| it.to_string_lossy());
                    let next = next.unwrap_or_default();
                    let (name, value) = long.split_once('=').unwrap_or((long, &next));
                    component.long_options.push((name.into(), value.into()));
                    !is_flag && !long.contains('=')
                }
                None => {
                    // Flags may be bundled, and the first other letter takes the rest as its value.
                    let rest = option[1..].trim_start_matches(|it| SHORT_FLAGS.contains(it));
                    rest.len() == 1 && rest.starts_with(char::is_alphabetic)
                }
            };
            let (taken, rest) = words.split_at(words.len().min(1 + usize::from(has_value)));
            component.options.extend(taken);
            words = rest;
        }
        component.rest = words;
        component
    }

    /// The program and its arguments.
    fn task(&self) -> &'a [OsString] {
        self.rest.strip_prefix(&["--".into()]).unwrap_or(self.rest)
    }

    /// Whether what follows the options is a command that a shell could run.
    fn is_plain(&self) -> bool {
        ["multi-prog", "bcast"]
            .iter()
            .all(|it| self.value(it).is_none())
            && env::var_os("SLURM_BCAST").is_none()
    }

    /// srun takes any clear abbreviation, and the last of two values.
    fn value(&self, option: &str) -> Option<String> {
        let mut given = self.long_options.iter().rev();
        let found = given.find(|(name, _)| name.len() >= 3 && option.starts_with(name));
        found.map(|(_, value)| value.clone())
    }

    /// The name that the step would have had, were it not started by a shell.
    fn default_name(&self, program: &OsString) -> Option<String> {
        let is_set = |name| env::var_os(name).is_some();
        let is_named = is_set("SLURM_JOB_NAME") && !is_set("SLURM_JOB_ID");
        let name = Path::new(program).file_name()?.to_string_lossy().into();
        let mut options = self.options.iter().map(|it| it.to_string_lossy());
        let is_mentioned = options
            .any(|it| it.starts_with("-J") || it.starts_with("--job-name") || it.contains("%x"));
        (!is_named && !is_mentioned).then_some(name)
    }
}

/// Adds tagmq's variables to a list for `--export`. They go by name, as their values hold commas.
fn with_ours(list: &str, variables: &[(String, String)]) -> Result<String, Fault> {
    let is = |entry: &str, word: &str| entry.eq_ignore_ascii_case(word);
    let entries = list
        .split(',')
        .filter(|it| !it.is_empty() && !is(it, "NONE") && !is(it, "NIL"));
    let mut entries = Vec::from_iter(entries.map(String::from));
    for (name, value) in entries
        .iter()
        .filter_map(|it| it.strip_prefix(PREFIX)?.split_once('='))
    {
        selection::check_layer("srun's --export", name, value, false)?;
        parameters::apply(&mut Settings::default(), name, value)?;
    }
    if !entries.iter().any(|it| is(it, "ALL")) {
        let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let ours = inherited.filter(|it| it.starts_with(PREFIX) && it.contains("tagmq"));
        let ours = ours.chain(variables.iter().map(|(name, _)| name.clone()));
        for name in ours.chain(forwarding::fabric_variables()) {
            if !entries.iter().any(|it| it.split('=').next() == Some(&name)) {
                entries.push(name);
            }
        }
    }
    Ok(entries.join(","))
}

/// A shell that makes sure of the plugin on its node, and then becomes the program.
fn checked_task(selection: &Selection, is_renamed: bool, task: &[OsString]) -> Vec<OsString> {
    let script = plugin::host_script(&selection.plugin_folder);
    // One task speaks for each node. It ends the step, whose other tasks would wait in MPI_Init.
    let mut script = format!(
        r#"check() ({script})
           if [ "$SLURM_LOCALID" = 0 ]
           then check || {{ scancel "$SLURM_JOB_ID.$SLURM_STEP_ID"; exit 1; }}
           else check 2>/dev/null || {{ sleep 5; exit 1; }}
           fi; "#
    );
    if let Some(name) = env::var("SLURM_JOB_NAME").ok().filter(|_| is_renamed) {
        script += &format!("export SLURM_JOB_NAME={}; ", quote(&name));
    }
    if let Some(plugin) = selection.preloaded() {
        let plugin = quote(&plugin.to_string_lossy());
        script += &format!(r#"export {PRELOAD}="${{{PRELOAD}:+${PRELOAD}:}}"{plugin}; "#);
    }
    script += r#"exec "$@""#;
    // dash would drop exported functions, such as `module`.
    let shell: &[&str] = match Path::new("/bin/bash").exists() {
        true => &["/bin/bash", "--posix", "-c"],
        false => &["/bin/sh", "-c"],
    };
    let mut words = Vec::from_iter(shell.iter().map(OsString::from));
    words.extend([script.into(), "tagmq".into()]);
    // After PATH, srun looks in the working directory.
    let here = Path::new(".").join(&task[0]);
    let is_here = which::which(&task[0]).is_err() && here.is_file();
    words.push(if is_here {
        here.into()
    } else {
        task[0].clone()
    });
    words.extend_from_slice(&task[1..]);
    words
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    #[rstest]
    #[case("-n 4 -N2 p --export=NONE", None)]
    #[case("-lun 4 --overlap --export NONE -K1 p", Some("NONE"))]
    #[case("--export=ALL --ntasks 4 --exp=A,B --exclusive -- p x", Some("A,B"))]
    #[case("--report a -n 1 --report=b --export A p", Some("A"))]
    #[case("-Jx --label -o out p -n 1", None)]
    fn options_end_at_the_program(#[case] line: &str, #[case] exports: Option<&str>) {
        let words = Vec::from_iter(line.split(' ').map(OsString::from));
        let component = Component::read(&words);
        assert_eq!(component.task()[0], "p");
        assert_eq!(component.value("export").as_deref(), exports);
    }
}
