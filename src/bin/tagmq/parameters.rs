//! The MCA variables that a job will have. Open MPI's own library finds and reads the files.
//!
//! It does so in a child process, because it reads the environment, installs signal handlers, and
//! prints complaints that mpirun is about to print again.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use serde::{Deserialize, Serialize};
use tagmq::Settings;
use tagmq::internals::settings::value_in_file;
use tagmq::internals::transport::Fault;

use crate::openmpi::{self, OpenMpi};

/// What makes an environment variable of an MCA variable's name.
pub const PREFIX: &str = "OMPI_MCA_";
pub const SETTING_PREFIX: &str = "mtl_tagmq_";

/// Beside the settings, the variables that the launcher asks about.
const OF_INTEREST: &str = "pml ompi_pml mtl ompi_mtl osc pml_monitoring_enable orte_launch_agent \
    mpi_ft_enable mca_base_env_list mca_base_env_list_delimiter mca_base_env_list_internal";
/// Three names of one variable. Where two are given, the first wins.
pub const COMPONENT_PATH: [&str; 3] = [
    "mca_component_path",
    "opal_mca_base_component_path",
    "mca_base_component_path",
];

/// An assignment gives an MCA variable its value by an option of the launcher's.
pub struct Assignment {
    pub name: String,
    pub value: String,
    pub place: Place,
}

/// The place where an option stands.
pub enum Place {
    /// The index of the argument that ends in the value.
    Argument(usize),
    AppFile(String),
    /// One of tagmq's own flags, which mpirun and srun never see.
    Flag,
}

/// By name, each with its source.
pub type Values = BTreeMap<String, (String, Source)>;

/// The parameters are what Open MPI would see, were the job started without tagmq.
#[derive(Default, Serialize, Deserialize)]
pub struct Parameters {
    pub values: Values,
    /// Open MPI's own folder of components.
    pub components: PathBuf,
    pub lacks_dlopen: bool,
}

/// A source is where a value came from.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Source {
    SiteFile,
    UserFile,
    /// The environment, or mpirun's options.
    Given,
    /// The site's file that wins over everything.
    Override(String),
}

impl Parameters {
    /// Finds the Open MPI in use and its parameters. Each takes a child, so they run side by side.
    pub fn survey(assignments: &[Assignment]) -> (Result<OpenMpi, Fault>, Self) {
        let question = OpenMpi::ask();
        let mpirun = question.as_ref().map_or(Path::new(""), |it| &it.mpirun);
        let parameters = Self::read(mpirun, assignments);
        (question.and_then(openmpi::Question::answer), parameters)
    }

    /// Without a library that answers, the files are left to the ranks.
    pub fn read(mpirun: &Path, assignments: &[Assignment]) -> Self {
        let inherited = env::vars_os().filter_map(|(name, value)| {
            let name = name.to_str()?.strip_prefix(PREFIX)?;
            Some((name.to_string(), value.to_string_lossy().into_owned()))
        });
        let assigned = assignments
            .iter()
            .map(|it| (it.name.clone(), it.value.clone()));
        let given = BTreeMap::from_iter(inherited.chain(assigned));
        let ask = || {
            let mut child = Command::new(env::current_exe().ok()?);
            child
                .arg("read-parameters")
                .arg(openmpi::libopen_pal(mpirun)?);
            child.envs(
                given
                    .iter()
                    .map(|(name, value)| (format!("{PREFIX}{name}"), value)),
            );
            // Where the library links UCX, installing its memory hooks takes 0.4 s.
            child.env("UCX_MEM_EVENTS", "n");
            let output = child.stdin(Stdio::null()).output().ok()?.stdout;
            serde_json::from_str(String::from_utf8_lossy(&output).lines().last()?).ok()
        };
        let mut parameters: Self = ask().unwrap_or_default();
        for (name, value) in given {
            if !matches!(parameters.values.get(&name), Some((_, Source::Override(_)))) {
                parameters.values.insert(name, (value, Source::Given));
            }
        }
        parameters
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(|(value, _)| value.as_str())
    }

    /// The folders that Open MPI would search for components.
    pub fn component_path(&self) -> &str {
        let given = COMPONENT_PATH.iter().filter_map(|it| self.values.get(*it));
        let given = given.min_by_key(|(_, source)| *source != Source::Given);
        given.map_or("SYS_DEFAULT:USER_DEFAULT", |(path, _)| path)
    }

    /// Checks the variables that are meant for tagmq, and gives them the names that Open MPI knows.
    pub fn settings(&self) -> Result<(Settings, Values), Fault> {
        let (mut settings, mut named) = (Settings::default(), BTreeMap::new());
        // Lower case sorts last, so the spelling that Open MPI knows wins.
        for (name, (value, source)) in &self.values {
            let value = match source {
                Source::Given => value,
                _ => value_in_file(value),
            };
            if let Some(proper) = apply(&mut settings, name, value)? {
                named.insert(proper, (value.into(), source.clone()));
            }
        }
        Ok((settings, named))
    }
}

/// Open MPI silently ignores a misspelt name, so this is the one place that can catch it.
pub fn apply(settings: &mut Settings, name: &str, value: &str) -> Result<Option<String>, Fault> {
    let proper = name.trim().to_ascii_lowercase();
    if !proper.contains("tagmq") {
        return Ok(None);
    }
    let remedy = format!("correct or remove {name}");
    let Some(setting) = proper
        .trim_start_matches("ompi_")
        .strip_prefix(SETTING_PREFIX)
    else {
        let cause = format!("{name} is not a setting: their names start with {SETTING_PREFIX}");
        return Err(Fault::new(cause, remedy));
    };
    let applied = settings.set(setting, value);
    applied.map_err(|error| Fault::new(error.to_string(), remedy))?;
    Ok(Some(format!("{SETTING_PREFIX}{setting}")))
}

/// Whether a selection such as `a,b` or `^c` lets Open MPI choose `component`.
pub fn allows(selection: &str, component: &str) -> bool {
    let names = selection.trim_start_matches('^');
    let is_named = names.split(',').any(|name| name.trim() == component);
    names.is_empty() || is_named != selection.starts_with('^')
}

/// The child's side: prints what the files say.
pub fn print(libopen_pal: &Path) -> Result<(), Fault> {
    // SAFETY: the path names Open MPI's library, and this process has no other thread or purpose.
    let parameters = unsafe { ask_library(libopen_pal) };
    let parameters = parameters.map_err(|it| Fault::new(it.to_string(), "install Open MPI"))?;
    println!(
        "\n{}",
        serde_json::to_string(&parameters).unwrap_or_default()
    );
    Ok(())
}

type Text = *const c_char;
type Find = unsafe extern "C" fn(Text, Text, Text, Text) -> c_int;
type Get = unsafe extern "C" fn(c_int, *mut *const Text, *mut c_int, *mut Text) -> c_int;
#[rustfmt::skip]
type Register = unsafe extern "C" fn(
    Text, Text, Text, Text, Text, c_int, *mut c_void, c_int, c_int, c_int, c_int, *mut Text,
) -> c_int;
type Parse = unsafe extern "C" fn(Text, unsafe extern "C" fn(Text, Text)) -> c_int;

/// # Safety
/// The file must be the `libopen-pal` of Open MPI 4.1 or later.
unsafe fn ask_library(file: &Path) -> Result<Parameters, Box<dyn std::error::Error>> {
    // From mca_base_var.h.
    const TYPE_STRING: c_int = 5;
    const FROM_FILE: c_int = 3;
    const FROM_OVERRIDE: c_int = 5;
    static NAMES: Mutex<Vec<String>> = Mutex::new(Vec::new());
    unsafe extern "C" fn note(name: Text, _value: Text) {
        // SAFETY: the parser passes a terminated string.
        let name = unsafe { text(name) };
        // A synonym answers for all three, and an old name that we passed on would be warned of.
        let is_wanted =
            name.to_ascii_lowercase().contains("tagmq") || COMPONENT_PATH.contains(&&*name);
        if let Ok(mut names) = NAMES.lock() {
            names.extend(is_wanted.then_some(name));
        }
    }

    // SAFETY: each symbol has the type that every series declares, and the library and each
    // variable's storage are leaked. Every variable that is read here is a string.
    unsafe {
        let library = Box::leak(Box::new(Library::open(
            Some(file),
            RTLD_LAZY | RTLD_GLOBAL,
        )?));
        type Init = unsafe extern "C" fn(*mut c_int, *mut c_void) -> c_int;
        if library.get::<Init>(b"opal_init_util")?(null_mut(), null_mut()) != 0 {
            return Err("Open MPI's library did not start".into());
        }
        let expand =
            library.get::<unsafe extern "C" fn(Text) -> Text>(b"opal_install_dirs_expand")?;
        let find = library.get::<Find>(b"mca_base_var_find")?;
        let register = library.get::<Register>(b"mca_base_var_register")?;
        let get = library.get::<Get>(b"mca_base_var_get_value")?;
        let variable = |name: &str| {
            let name = CString::new(name).ok()?;
            let (name, none) = (name.as_ptr(), null());
            let mut index = find(none, none, none, name);
            if index < 0 {
                let (kind, storage) = (TYPE_STRING, Box::leak(Box::new(none)));
                index = register(
                    none,
                    none,
                    none,
                    name,
                    none,
                    kind,
                    null_mut(),
                    0,
                    0,
                    0,
                    1,
                    storage,
                );
            }
            let (mut storage, mut source, mut file) = (null(), 0, null());
            let is_read = get(index, &mut storage, &mut source, &mut file) == 0;
            is_read.then(|| (text(*storage), source, text(file)))
        };

        // This is the parser inside mca_base_parse_paramfile, whose own list has a layout that
        // depends on how Open MPI was built.
        let parse = library.get::<Parse>(b"opal_util_keyval_parse")?;
        for list in [
            "param_files",
            "param_file_prefix",
            "envar_file_prefix",
            "override_param_file",
        ] {
            let (files, ..) = variable(&format!("mca_base_{list}")).unwrap_or_default();
            for file in files.split([',', ':']).filter(|it| Path::new(it).is_file()) {
                parse(CString::new(file)?.as_ptr(), note);
            }
        }

        let site = text(expand(c"${sysconfdir}/openmpi-mca-params.conf".as_ptr()));
        let mut values = BTreeMap::new();
        for name in NAMES
            .lock()?
            .iter()
            .map(|it| &**it)
            .chain(OF_INTEREST.split(' '))
        {
            let (value, source) = match variable(name) {
                Some((value, FROM_FILE, file)) if file == site => (value, Source::SiteFile),
                Some((value, FROM_FILE, _)) => (value, Source::UserFile),
                Some((value, FROM_OVERRIDE, file)) => (value, Source::Override(file)),
                _ => continue,
            };
            values.insert(name.into(), (value, source));
        }
        let loaders = library.get::<*const *const c_void>(b"mca_dl_base_static_components");
        Ok(Parameters {
            values,
            components: text(expand(c"${pkglibdir}".as_ptr())).into(),
            lacks_dlopen: loaders.is_ok_and(|first| (**first).is_null()),
        })
    }
}

/// # Safety
/// The pointer must be null, or lead to a terminated string.
unsafe fn text(pointer: Text) -> String {
    // SAFETY: the caller vouches for it.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
    text.unwrap_or_default().to_string_lossy().into()
}
