//! The manual page and the completions, both made from the command line's definition.

use std::io::{self, Write};

use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use tagmq::internals::settings::TABLE;

use crate::parameters::SETTING_PREFIX;

pub const EXAMPLES: &str = "\
Examples:
  tagmq run -n 4 ./program
  tagmq run --mca mtl_tagmq_transports shm,ucx --hostfile hosts ./program
  tagmq run --report job.html -n 4 ./program
  tagmq srun -N 2 -n 8 ./program
  tagmq why
  tagmq report -o job.html";

pub fn print_page(command: Command) -> io::Result<()> {
    let mut text = Roff::new();
    text.control("SH", ["COMMANDS"]);
    for action in public(&command) {
        let name = format!("tagmq {}", action.get_name());
        let usage = action.clone().bin_name(name).render_usage().to_string();
        let about = action.get_long_about().or(action.get_about());
        text.control("TP", [])
            .text([bold(usage.trim_start_matches("Usage: "))]);
        text.text([roman(about.map(ToString::to_string).unwrap_or_default())]);
        for option in action.get_arguments().filter(|it| it.get_long().is_some()) {
            let (name, help) = (option.get_long(), option.get_help());
            let help = help.map(|help| format!(": {help}"));
            text.control("br", []).text([
                bold(format!("--{}", name.unwrap_or_default())),
                roman(help.unwrap_or_default()),
            ]);
        }
    }
    text.control("SH", ["SETTINGS"]).text([roman(
        "Each is an MCA variable: give it with --mca NAME VALUE, as OMPI_MCA_NAME in the \
         environment, or in ~/.openmpi/mca-params.conf.",
    )]);
    for row in &TABLE {
        let (name, default) = (format!("{SETTING_PREFIX}{}", row.name), row.default);
        let default = format!(
            " (default: {})",
            if default.is_empty() { "none" } else { default }
        );
        text.control("TP", []).text([bold(name), roman(default)]);
        text.text([roman(format!("{} Accepts {}.", row.meaning, row.accepts))]);
    }
    let examples = EXAMPLES.lines().skip(1).map(str::trim);
    text.control("SH", ["EXAMPLES"]).control("nf", []);
    text.text([roman(Vec::from_iter(examples).join("\n"))])
        .control("fi", []);
    text.control("SH", ["SEE ALSO"])
        .text([roman("mpirun(1), srun(1), ompi_info(1)")]);

    let (page, output) = (Man::new(command), &mut io::stdout());
    page.render_title(output)?;
    page.render_name_section(output)?;
    page.render_synopsis_section(output)?;
    text.to_writer(output)?;
    output.flush()
}

pub fn print_completions(command: &Command, shell: Shell) {
    // The generator would offer hidden subcommands too.
    let mut command = Command::new("tagmq")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(public(command).cloned());
    clap_complete::generate(shell, &mut command, "tagmq", &mut io::stdout());
}

fn public(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|it| !it.is_hide_set())
}
