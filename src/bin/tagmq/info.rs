//! `tagmq info`: what a job that started on this host would get.

use std::cmp::Reverse;
use std::env;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tagmq::Settings;
use tagmq::internals::settings::TABLE;
use tagmq::internals::transport::network::{self, Network, Priority};
use tagmq::internals::transport::shm::Shm;
use tagmq::internals::transport::{Fault, Kind, Opening, WorkerId};

use crate::forwarding::PRELOAD;
use crate::openmpi::OpenMpi;
use crate::parameters::{self, Parameters, SETTING_PREFIX, Source, Values};
use crate::plugin::{self, OtherHosts};
use crate::selection::Selection;

/// What opening a transport gave: each of its networks, with its name.
type Found = Result<Vec<(Priority, String)>, Fault>;

pub fn print(shows_all: bool) -> Result<(), Fault> {
    let (open_mpi, parameters) = Parameters::survey(&[]);
    let (settings, given) = parameters.settings()?;
    let worker = WorkerId::random();
    let opening = Opening {
        settings: &settings,
        worker,
        job_key: u128::from(worker.0).to_le_bytes(),
        ranks: 1,
        local_rank: 0,
        local_ranks: 1,
        is_oversubscribed: false,
    };
    // Some libraries open only once in a process, so these are not tried again below.
    let chosen = network::open_between_hosts(&opening);
    let chosen = Vec::from_iter(chosen.into_iter().map(|(kind, it)| (kind, it.map(close))));

    println!("tagmq {}", env!("CARGO_PKG_VERSION"));
    let row = |subject: &str, text: &str| println!("  {subject:14} {text}");
    row(
        "Open MPI",
        &verdict(open_mpi.as_ref().map_err(Fault::clone).and_then(describe)),
    );
    if open_mpi.is_ok() {
        row("Plain mpirun", &plain_mpirun(&parameters));
    }
    row("Between hosts", &between_hosts(&chosen));
    let selection = Selection::new(open_mpi.as_ref().ok(), parameters, OtherHosts::Checked);
    row(
        "Plugin",
        &verdict(selection.map(|it| match it.preloaded() {
            Some(file) => format!(
                "{}, preloaded, as this Open MPI loads none itself",
                file.display()
            ),
            None => it.plugin_folder.display().to_string(),
        })),
    );

    println!("\nTransports");
    for kind in Kind::ALL {
        let found = match (kind, chosen.iter().find(|it| it.0 == kind)) {
            (Kind::Shm, _) => Shm::open(&opening).map(|_| "shared memory, within a host".into()),
            (_, Some((_, found))) => found.clone().map(names),
            (_, None) => network::open(kind, &opening).map(close).map(names),
        };
        println!(
            "  {kind:7} {}",
            verdict(found.map(|it| format!("usable: {it}")))
        );
    }
    print_settings(&given, shows_all);
    Ok(())
}

fn verdict(outcome: Result<String, Fault>) -> String {
    outcome.unwrap_or_else(|fault| format!("not usable: {fault}"))
}

fn describe(open_mpi: &OpenMpi) -> Result<String, Fault> {
    let (version, mpirun) = (&open_mpi.version, open_mpi.mpirun.display());
    Ok(format!(
        "{version}, {mpirun}; layout {}",
        open_mpi.layout()?
    ))
}

/// Wherever Open MPI can find the plugin and may choose it, it outranks the other layers.
fn plain_mpirun(parameters: &Parameters) -> String {
    let list = |name| {
        parameters
            .value(&format!("ompi_{name}"))
            .or(parameters.value(name))
    };
    let (pml, mtl) = (
        list("pml").unwrap_or_default(),
        list("mtl").unwrap_or_default(),
    );
    let is_allowed = parameters::allows(pml, "cm") && parameters::allows(mtl, "tagmq");
    match visible_plugin(parameters).filter(|_| is_allowed) {
        Some(folder) if plugin::holds_plugin(&folder) => "uses tagmq".into(),
        Some(folder) => format!("uses another build of tagmq, in {}", folder.display()),
        None if is_allowed && mtl == "tagmq" => {
            r#"fails, as mtl is tagmq but the plugin is out of its sight; run eval "$(tagmq env)""#
                .into()
        }
        None => r#"does not use tagmq; type tagmq run, or first eval "$(tagmq env)""#.into(),
    }
}

fn visible_plugin(parameters: &Parameters) -> Option<PathBuf> {
    let preload = env::var(PRELOAD).unwrap_or_default();
    let preloaded = preload
        .split([':', ' '])
        .filter(|it| it.ends_with(plugin::FILE_NAME));
    let preloaded = preloaded.filter_map(|file| Some(Path::new(file).parent()?.into()));
    let searched = parameters
        .component_path()
        .split(':')
        .filter(|_| !parameters.lacks_dlopen);
    let searched = searched.filter_map(|folder| match folder {
        "SYS_DEFAULT" | "SYSTEM_DEFAULT" => Some(parameters.components.clone()),
        "USER_DEFAULT" | "USR_DEFAULT" => Some(env::home_dir()?.join(".openmpi/components")),
        _ => Some(folder.into()),
    });
    preloaded
        .chain(searched)
        .find(|folder: &PathBuf| folder.join(plugin::FILE_NAME).is_file())
}

/// In the order in which two hosts like this one would prefer them.
fn between_hosts(chosen: &[(Kind, Found)]) -> String {
    let mut networks = Vec::from_iter(chosen.iter().flat_map(|it| it.1.iter().flatten()));
    networks.sort_by_key(|(priority, name)| (Reverse(priority), name));
    let mut names = networks.iter().map(|it| it.1.clone());
    match (names.next(), names.next()) {
        (Some(best), Some(other)) => format!("{best}; or {other}, with a host that lacks it"),
        (Some(only), None) => only,
        _ if chosen.is_empty() => "nothing, as the setting transports allows no network".into(),
        _ => "nothing, as no network that is allowed below is usable".into(),
    }
}

fn close(networks: Vec<Box<dyn Network>>) -> Vec<(Priority, String)> {
    let close = |network: Box<dyn Network>| {
        let medium = match network.priority() {
            Priority::Datagrams => "datagrams",
            Priority::Sockets => "sockets",
            Priority::Verbs | Priority::Rdma => "RDMA",
            Priority::Native => "its own adapter",
        };
        let found = (
            network.priority(),
            format!("{} over {medium}", network.fabric()),
        );
        network.close(Instant::now() + Duration::from_secs(1));
        found
    };
    networks.into_iter().map(close).collect()
}

fn names(networks: Vec<(Priority, String)>) -> String {
    Vec::from_iter(networks.into_iter().map(|it| it.1)).join(", ")
}

fn print_settings(given: &Values, shows_all: bool) {
    match shows_all {
        true => println!("\nSettings (--mca {SETTING_PREFIX}NAME VALUE)"),
        false => println!("\nSettings that differ from their defaults (--all explains every one)"),
    }
    let mut is_empty = true;
    for row in &TABLE {
        let (name, default) = (row.name, row.default);
        let differs = |(value, _): &&(String, Source)| {
            let mut changed = Settings::default();
            changed.set(name, value).is_ok()
                && format!("{changed:?}") != format!("{:?}", Settings::default())
        };
        match given
            .get(&format!("{SETTING_PREFIX}{name}"))
            .filter(differs)
        {
            Some((value, source)) => {
                let place = match source {
                    Source::Given => "the environment",
                    Source::UserFile => "your parameter file",
                    Source::SiteFile => "the site's parameter file",
                    Source::Override(file) => file,
                };
                println!(
                    "  {name} = {} (default: {default}), from {place}",
                    value.trim()
                );
            }
            None if shows_all => println!("  {name} = {default}"),
            None => continue,
        }
        is_empty = false;
        if shows_all {
            println!("      {}\n      Accepts {}.", row.meaning, row.accepts);
        }
    }
    if is_empty {
        println!("  none");
    }
}
