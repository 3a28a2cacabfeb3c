//! The MPI program that the tests launch: `ranks [NAME=VALUE]... CASE...` runs the cases in turn.
//!
//! A case is a plain function. MPI starts when it first calls [`world`], so it can act before
//! MPI_Init, and it can act after MPI_Finalize by calling [`session::finalize`] itself.
//! `threads=1` asks for MPI_THREAD_MULTIPLE.

use std::process::ExitCode;

use mpi::traits::CommunicatorCollectives;

use crate::session::world;

/// Lists a module's cases under their functions' names.
macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        pub const CASES: &[crate::Case] = &[$((stringify!($case), $case)),*];
    };
}

mod absence;
mod channel;
mod payload;
mod request;
mod session;

mod closing;
mod collectives;
mod communicators;
mod confinement;
mod datatypes;
mod dynamic;
mod fairness;
mod faults;
mod figures;
mod instructions;
mod introspection;
mod life_cycle;
mod messages;
mod one_sided;
mod progress;
mod shapes;
mod soak;
mod stuck;

type Case = (&'static str, fn());

const CASES: &[&[Case]] = &[
    closing::CASES,
    collectives::CASES,
    communicators::CASES,
    confinement::CASES,
    datatypes::CASES,
    dynamic::CASES,
    fairness::CASES,
    faults::CASES,
    figures::CASES,
    instructions::CASES,
    introspection::CASES,
    life_cycle::CASES,
    messages::CASES,
    one_sided::CASES,
    progress::CASES,
    shapes::CASES,
    soak::CASES,
    stuck::CASES,
];

fn main() -> ExitCode {
    let known = CASES.concat();
    let names = std::env::args().skip(1).filter(|word| !word.contains('='));
    let find = |name: String| known.iter().find(|case| case.0 == name);
    let chosen: Option<Vec<_>> = names.map(find).collect();
    let Some(chosen) = chosen.filter(|chosen| !chosen.is_empty()) else {
        eprintln!("usage: ranks [NAME=VALUE]... CASE...\nThe cases are:");
        known.iter().for_each(|case| eprintln!("  {}", case.0));
        return ExitCode::FAILURE;
    };
    for (index, &(name, run)) in chosen.into_iter().enumerate() {
        // Keeps one case's wildcards from the next one's messages.
        if index > 0 {
            world().barrier();
        }
        end_job_on_panic(name);
        run();
    }
    session::finalize();
    if session::speaks_for_the_job() {
        println!("cases passed");
    }
    ExitCode::SUCCESS
}

/// Unwinding would wait for peers, in MPI_Comm_free and MPI_Finalize.
fn end_job_on_panic(case: &'static str) {
    std::panic::set_hook(Box::new(move |panic| {
        let rank = std::env::var("OMPI_COMM_WORLD_RANK").unwrap_or_default();
        // In one piece, as other ranks may be failing too.
        let report = format!("rank {rank}, in {case}, {panic}\n");
        eprint!("{report}");
        // SAFETY: _exit has no preconditions.
        unsafe { libc::_exit(1) }
    }));
}
