//! The flags that `tagmq run` and `tagmq srun` have of their own. Each sets the setting of its name.

use std::ffi::OsString;

use clap::{Arg, ArgAction};
use tagmq::internals::transport::Fault;

use crate::parameters::{Assignment, Place, SETTING_PREFIX};

/// The name, what its value is called unless it is a switch, and the help.
#[rustfmt::skip]
const FLAGS: &[(&str, Option<&str>, &str)] = &[
    ("check", None, "Look for mistakes in the program's use of MPI, and fail if there is one"),
    ("report", Some("FILE"), "Write where the job's time went: a page, or JSON if the name ends in .json"),
];

/// The flag that these words begin with, and how many of them it takes. A missing value is empty.
pub fn read(words: &[OsString]) -> Option<(Assignment, usize)> {
    let first = words.first()?.to_string_lossy();
    let word = first.strip_prefix("--")?;
    let (given, attached) = word
        .split_once('=')
        .map_or((word, None), |(name, value)| (name, Some(value)));
    let &(name, value_name, _) = FLAGS.iter().find(|flag| flag.0 == given)?;
    let next = words.get(1).map(|it| it.to_string_lossy());
    let (value, len) = match (attached, value_name, next) {
        (Some(value), ..) => (value.into(), 1),
        (None, None, _) => ("1".into(), 1),
        (None, Some(_), Some(next)) if !next.starts_with('-') => (next.into(), 2),
        (None, Some(_), _) => (String::new(), 1),
    };
    let (name, place) = (format!("{SETTING_PREFIX}{name}"), Place::Flag);
    Some((Assignment { name, value, place }, len))
}

pub fn lacks_value(variable: &str) -> Fault {
    let name = variable.trim_start_matches(SETTING_PREFIX);
    Fault::new(format!("--{name} has no value"), "see `tagmq run --help`")
}

/// What the help, the manual page and the completions say of them.
pub fn for_help() -> impl Iterator<Item = Arg> {
    FLAGS.iter().map(|&(name, value_name, help)| {
        let flag = Arg::new(name).long(name).help(help).overrides_with(name);
        match value_name {
            Some(value_name) => flag.value_name(value_name),
            None => flag.action(ArgAction::SetTrue),
        }
    })
}
