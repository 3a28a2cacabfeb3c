//! `tagmq info`: what this build can do on this host.

use std::time::{Duration, Instant};

use tagmq::internals::settings::TABLE;
use tagmq::internals::transport::network::{self, Priority};
use tagmq::internals::transport::shm::Shm;
use tagmq::internals::transport::{Fault, Kind, Opening, WorkerId};

use crate::openmpi::OpenMpi;
use crate::parameters::{Parameters, SETTING_PREFIX};
use crate::plugin::OtherHosts;
use crate::selection::Selection;

pub fn print() -> Result<(), Fault> {
    let found = OpenMpi::find();
    let open_mpi = found.as_ref().ok();
    let parameters = Parameters::read(open_mpi, &[]);
    let (settings, given) = parameters.settings()?;
    let selection = Selection::new(open_mpi, parameters, OtherHosts::Checked);
    println!("tagmq {}", env!("CARGO_PKG_VERSION"));
    let describe = |it: OpenMpi| format!("Open MPI {}, {}", it.version, it.mpirun.display());
    let layout = open_mpi.map(|it| it.layout().map(|layout| layout.to_string()));
    report("mpirun", found.map(describe));
    if let Some(layout) = layout {
        report("layout", layout);
    }
    report(
        "plugin",
        selection.map(|it| it.plugin_folder.display().to_string()),
    );

    println!("\nTransports");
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
    for kind in Kind::ALL {
        report(kind.name(), probe(kind, &opening));
    }

    println!("\nSettings (--mca {SETTING_PREFIX}NAME VALUE)");
    for row in &TABLE {
        let (name, default) = (row.name, row.default);
        match given.get(&format!("{SETTING_PREFIX}{name}")) {
            Some((value, _)) => println!("  {name} = {value} (default: {default})"),
            None => println!("  {name} = {default}"),
        }
        println!("      {}\n      Accepts {}.", row.meaning, row.accepts);
    }
    Ok(())
}

fn report(subject: &str, outcome: Result<String, Fault>) {
    match outcome {
        Ok(detail) => println!("  {subject:7} usable: {detail}"),
        Err(fault) => println!("  {subject:7} not usable: {fault}"),
    }
}

/// Opens a transport as a job would, and closes it again.
fn probe(kind: Kind, opening: &Opening<'_>) -> Result<String, Fault> {
    if kind == Kind::Shm {
        return Shm::open(opening).map(|_| "shared memory, between the ranks of one host".into());
    }
    let mut found = Vec::new();
    for network in network::open(kind, opening)? {
        let priority = match network.priority() {
            Priority::Datagrams => "datagrams",
            Priority::Sockets => "sockets",
            Priority::Verbs | Priority::Rdma => "RDMA",
            Priority::Native => "its own adapter",
        };
        found.push(format!("{} over {priority}", network.fabric()));
        network.close(Instant::now() + Duration::from_secs(1));
    }
    Ok(found.join(", "))
}
