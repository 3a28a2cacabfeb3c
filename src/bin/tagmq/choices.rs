//! Checks the tagmq settings among a job's MCA variables.

use tagmq::Settings;
use tagmq::internals::transport::Fault;

use crate::mca::{Configuration, Variables};

pub const PREFIX: &str = "mtl_tagmq_";

/// The settings in the environment and the files, by their proper variable names.
pub fn read(configuration: &Configuration) -> Result<(Settings, Variables), Fault> {
    let mut given = configuration.site.clone();
    given.extend(configuration.user.clone());
    let mut settings = Settings::default();
    let mut variables = Variables::new();
    for (name, value) in given {
        if let Some(proper) = apply(&mut settings, &name, &value)? {
            variables.insert(proper, value);
        }
    }
    Ok((settings, variables))
}

/// If the variable is meant for tagmq, applies it and returns the name that Open MPI knows.
///
/// Open MPI silently ignores a misspelt name, so this is the one place that can catch it.
pub fn apply(settings: &mut Settings, name: &str, value: &str) -> Result<Option<String>, Fault> {
    let proper = name.trim().to_ascii_lowercase();
    if !proper.contains("tagmq") {
        return Ok(None);
    }
    let remedy = format!("correct or remove {name}");
    let Some(setting) = proper.strip_prefix(PREFIX) else {
        let cause = format!("{name} is not a setting: their names start with {PREFIX}");
        return Err(Fault::new(cause, remedy));
    };
    let applied = settings.set(setting, value);
    applied.map_err(|error| Fault::new(error.to_string(), remedy))?;
    Ok(Some(proper))
}
