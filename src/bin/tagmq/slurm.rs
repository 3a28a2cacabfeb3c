//! `tagmq srun`, and the check that Slurm has not started a launcher as each of its tasks.

use std::env;
use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;
use std::process::{self, Command};

use tagmq::Settings;
use tagmq::internals::transport::Fault;

use crate::launch::{self, Selection};
use crate::openmpi::{self, OpenMpi};
use crate::parameters::{self, PREFIX};
use crate::plugin::{self, quote};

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
    // Some sites have no mpirun.
    let mut selection = Selection::new(OpenMpi::find().ok().as_ref(), &[])?;
    selection.carry_settings(false)?;
    let mut command = Command::new("srun");
    command.envs(selection.environment());
    if !env::var("SLURM_MPI_TYPE").is_ok_and(|it| it.starts_with("pmix")) {
        // The user's own option comes later, and wins.
        command.arg("--mpi=pmix");
    }
    let mut exports = ["SRUN_EXPORT_ENV", "SLURM_EXPORT_ENV"]
        .iter()
        .find_map(|it| env::var(it).ok());
    // A colon parts the components of a heterogeneous job.
    for (index, words) in arguments.split(|word| word == ":").enumerate() {
        let component = Component::read(words);
        exports = component.value("export").or(exports);
        command.args((index > 0).then_some(":"));
        let task = &words[component.program..];
        if let Some(program) = task.first() {
            openmpi::check_linkage(program)?;
        }
        // With these, what follows the options is no command that a shell could run.
        let is_plain = ["multi-prog", "bcast"]
            .iter()
            .all(|it| component.value(it).is_none())
            && env::var_os("SLURM_BCAST").is_none();
        let script = plugin::host_script(&selection.plugin_folder);
        let script = script.filter(|_| is_plain && !task.is_empty());
        let name = script
            .as_ref()
            .and_then(|_| component.default_name(&task[0]));
        command.args(name.iter().flat_map(|name| ["--job-name", name]));
        command.args(&words[component.options.clone()]);
        if let Some(list) = &exports {
            command.arg(format!("--export={}", with_ours(list, &selection)?));
        }
        match script {
            Some(script) => command.args(checked_task(&script, name.is_some(), task)),
            None => command.args(&words[component.options.end..]),
        };
    }
    Ok(command)
}

struct Component {
    options: Range<usize>,
    program: usize,
    long_options: Vec<(String, String)>,
    mentions_job_name: bool,
}

impl Component {
    fn read(words: &[OsString]) -> Self {
        let word = |at: usize| words.get(at).map(|it| it.to_string_lossy().into_owned());
        let (mut at, mut long_options) = (0, Vec::new());
        while let Some(option) = word(at).filter(|it| it.starts_with('-') && it != "--") {
            at += 1;
            let Some(long) = option.strip_prefix("--") else {
                // Flags may be bundled, and the first other letter takes the rest as its value.
                let rest = option[1..].trim_start_matches(|it| SHORT_FLAGS.contains(it));
                at += usize::from(rest.len() == 1 && rest.starts_with(char::is_alphabetic));
                continue;
            };
            long_options.push(match long.split_once('=') {
                Some((name, value)) => (name.into(), value.into()),
                None if LONG_FLAGS.split(' ').any(|it| it.starts_with(long)) => {
                    (long.into(), String::new())
                }
                None => {
                    at += 1;
                    (long.into(), word(at - 1).unwrap_or_default())
                }
            });
        }
        let at = at.min(words.len());
        Self {
            options: 0..at,
            program: at + usize::from(word(at).as_deref() == Some("--")),
            long_options,
            mentions_job_name: (0..at).filter_map(word).any(|it| {
                it.starts_with("-J") || it.starts_with("--job-name") || it.contains("%x")
            }),
        }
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
        (!is_named && !self.mentions_job_name).then_some(name)
    }
}

/// Adds tagmq's variables to a list for `--export`. They go by name, as their values hold commas.
fn with_ours(list: &str, selection: &Selection) -> Result<String, Fault> {
    let is = |entry: &str, word: &str| entry.eq_ignore_ascii_case(word);
    let entries = list
        .split(',')
        .filter(|it| !it.is_empty() && !is(it, "NONE") && !is(it, "NIL"));
    let mut entries = Vec::from_iter(entries.map(String::from));
    for (name, value) in entries
        .iter()
        .filter_map(|it| it.strip_prefix(PREFIX)?.split_once('='))
    {
        launch::check_layer("srun's --export", name, value, false)?;
        parameters::apply(&mut Settings::default(), name, value)?;
    }
    if !entries.iter().any(|it| is(it, "ALL")) {
        let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let ours = inherited.filter(|it| it.starts_with(PREFIX) && it.contains("tagmq"));
        let ours = ours.chain(selection.environment().map(|(name, _)| name));
        for name in ours.chain(launch::fabric_variables()) {
            if !entries.iter().any(|it| it.split('=').next() == Some(&name)) {
                entries.push(name);
            }
        }
    }
    Ok(entries.join(","))
}

/// A shell that makes sure of the plugin on its node, and then becomes the program.
fn checked_task(script: &str, is_renamed: bool, task: &[OsString]) -> Vec<OsString> {
    // One task speaks for each node. It ends the step, whose other tasks would wait in MPI_Init.
    let mut script = format!(
        r#"if [ "$SLURM_LOCALID" = 0 ]
           then ({script}) || {{ scancel "$SLURM_JOB_ID.$SLURM_STEP_ID"; exit 1; }}
           else ({script}) 2>/dev/null || {{ sleep 5; exit 1; }}
           fi; "#
    );
    if let Some(name) = env::var("SLURM_JOB_NAME").ok().filter(|_| is_renamed) {
        script += &format!("export SLURM_JOB_NAME={}; ", quote(&name));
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
    #[case("-Jx --label -o out p -n 1", None)]
    fn options_end_at_the_program(#[case] line: &str, #[case] exports: Option<&str>) {
        let words = Vec::from_iter(line.split(' ').map(OsString::from));
        let component = Component::read(&words);
        assert_eq!(words[component.program], "p");
        assert_eq!(component.value("export").as_deref(), exports);
    }
}
