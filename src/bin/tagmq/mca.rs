//! Reads the MCA variables that Open MPI will see: in arguments, the environment and files.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// What makes an environment variable of an MCA variable's name.
pub const PREFIX: &str = "OMPI_MCA_";
/// Under 5.0, PMIx takes the short name for its own and complains about what it finds there.
pub const COMPONENT_PATH: &str = match cfg!(ompi5) {
    true => "opal_mca_base_component_path",
    false => "mca_base_component_path",
};
/// Where Open MPI gathers the `-x` lines of its parameter files.
pub const FILE_EXPORTS: &str = "mca_base_env_list_internal";

const SITE_FOLDER: &str = env!("TAGMQ_OMPI_SYSCONFDIR");

pub type Variables = BTreeMap<String, String>;

/// The variables that apply to every rank, unless mpirun's arguments say otherwise.
pub struct Configuration {
    /// From the user's parameter files and, above them, the environment.
    pub user: Variables,
    pub site: Variables,
}

impl Configuration {
    pub fn read(arguments: &[OsString]) -> Self {
        let environment: Variables = env::vars_os()
            .filter_map(|(name, value)| {
                let name = name.to_str()?.strip_prefix(PREFIX)?;
                Some((name.into(), value.to_string_lossy().into()))
            })
            .collect();
        let home =
            env::var_os("HOME").map(|home| Path::new(&home).join(".openmpi/mca-params.conf"));
        let named = files_after(&["tune", "am"], arguments);
        let mut user = read_files(home.into_iter().chain(named));
        user.extend(environment);
        let site = read_files([Path::new(SITE_FOLDER).join("openmpi-mca-params.conf")]);
        Self { user, site }
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        let mut variables = self.user.iter().chain(&self.site);
        let found = variables.find(|(given, _)| canonical(given) == name);
        found.map(|(_, value)| value.as_str())
    }
}

/// The variables in files that win over the environment, each file with its name.
pub fn overriding_files(arguments: &[OsString]) -> Vec<(PathBuf, Vec<(String, String)>)> {
    let site = Path::new(SITE_FOLDER).join("openmpi-mca-params-override.conf");
    let mut files = vec![(site.clone(), Vec::from_iter(read_files([site])))];
    for file in files_after(&["app"], arguments) {
        let words = Vec::from_iter(lines(&file).iter().flat_map(|line| words(line)));
        let found = assignments(&words).into_iter();
        files.push((file, found.map(|it| (it.name, it.value)).collect()));
    }
    files
}

/// One `--mca NAME VALUE` or `-x OMPI_MCA_NAME=VALUE` among mpirun's arguments.
#[derive(Debug)]
pub struct Assignment {
    pub name: String,
    pub value: String,
    /// The index of the argument after the option.
    at: usize,
    is_export: bool,
}

impl Assignment {
    pub fn rewrite(&self, arguments: &mut [OsString], name: &str, value: &str) {
        if self.is_export {
            arguments[self.at] = format!("{PREFIX}{name}={value}").into();
        } else {
            arguments[self.at] = name.into();
            arguments[self.at + 1] = value.into();
        }
    }
}

/// Looks past the program's name too, because mpirun 4.1 does.
pub fn assignments(arguments: &[OsString]) -> Vec<Assignment> {
    let word = |at: usize| arguments.get(at)?.to_str();
    let assignment = |at: usize| {
        let option = option_name(word(at - 1)?)?;
        let (name, value) = match option {
            "mca" | "gmca" | "omca" | "gomca" => (word(at)?, word(at + 1)?),
            "x" => word(at)?.strip_prefix(PREFIX)?.split_once('=')?,
            _ => return None,
        };
        Some(Assignment {
            name: name.into(),
            value: value.into(),
            at,
            is_export: option == "x",
        })
    };
    (1..arguments.len()).filter_map(assignment).collect()
}

/// Resolves the other names that Open MPI accepts for the variables that tagmq sets.
pub fn canonical(name: &str) -> &str {
    match name {
        "ompi_pml" => "pml",
        "ompi_mtl" => "mtl",
        "mca_component_path" | "mca_base_component_path" | "opal_mca_base_component_path" => {
            COMPONENT_PATH
        }
        _ => name,
    }
}

/// Whether a selection such as `a,b` or `^c` lets Open MPI choose `component`.
pub fn allows(selection: &str, component: &str) -> bool {
    let names = selection.trim_start_matches('^');
    let is_named = names.split(',').any(|name| name.trim() == component);
    names.is_empty() || is_named != selection.starts_with('^')
}

/// The name of an option, which mpirun takes with one dash or two.
pub fn option_name(argument: &str) -> Option<&str> {
    argument.strip_prefix("--").or(argument.strip_prefix('-'))
}

fn files_after(options: &[&str], arguments: &[OsString]) -> Vec<PathBuf> {
    let lists = arguments.windows(2).filter_map(|pair| {
        let option = option_name(pair[0].to_str()?)?;
        pair[1].to_str().filter(|_| options.contains(&option))
    });
    lists
        .flat_map(|list| list.split(','))
        .map(Into::into)
        .collect()
}

/// A later file wins. One that cannot be read is for mpirun to complain about.
fn read_files(files: impl IntoIterator<Item = PathBuf>) -> Variables {
    let mut variables = Variables::new();
    let mut exports = Vec::new();
    for line in files.into_iter().flat_map(|file| lines(&file)) {
        if line.starts_with('-') {
            let words = words(&line);
            variables.extend(
                assignments(&words)
                    .into_iter()
                    .map(|it| (it.name, it.value)),
            );
            let exported = words.windows(2).filter(|pair| pair[0] == "-x");
            exports.extend(exported.map(|pair| pair[1].to_string_lossy().into_owned()));
        } else if let Some((name, value)) = line.split_once('=') {
            variables.insert(name.trim().into(), value.trim().into());
        }
    }
    if !exports.is_empty() {
        variables.insert(FILE_EXPORTS.into(), exports.join(";"));
    }
    variables
}

fn lines(file: &Path) -> Vec<String> {
    // Reading a pipe would take its content away from mpirun.
    let bytes = file.is_file().then(|| fs::read(file).ok()).flatten();
    let text = String::from_utf8_lossy(bytes.as_deref().unwrap_or_default());
    let lines = text.lines().map(str::trim);
    lines
        .filter(|line| !line.starts_with('#'))
        .map(Into::into)
        .collect()
}

/// Splits at spaces outside quotes, and drops the quotes.
fn words(line: &str) -> Vec<OsString> {
    let mut is_quoted = false;
    let words = line.split(|c: char| {
        is_quoted ^= c == '"' || c == '\'';
        c.is_whitespace() && !is_quoted
    });
    let words = words.filter(|word| !word.is_empty());
    words
        .map(|word| word.replace(['"', '\''], "").into())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    #[rstest]
    #[case("cm", true)]
    #[case("ob1,cm", true)]
    #[case("^ucx", true)]
    #[case("", true)]
    #[case("ob1", false)]
    #[case("cmx", false)]
    #[case("^ucx,cm", false)]
    fn selections_include_and_exclude(#[case] selection: &str, #[case] is_allowed: bool) {
        assert_eq!(allows(selection, "cm"), is_allowed);
    }

    #[test]
    fn assignments_are_found_in_every_form_and_context() {
        let arguments = words("-mca a 1 -x B=2 p : --gmca c '3 4' -x OMPI_MCA_d=5=6 q --mca cut");
        let found = assignments(&arguments);
        let found = Vec::from_iter(found.iter().map(|it| (&*it.name, &*it.value)));
        assert_eq!(found, [("a", "1"), ("c", "3 4"), ("d", "5=6")]);
    }
}
