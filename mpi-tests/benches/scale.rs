//! How tagmq scales, beside Open MPI's own layer (ob1 over vader) in the same run.
//!
//! `cargo bench -- [PART]...` runs the parts named, or all of them. `ROUNDS` (5) is the number of
//! jobs behind each median time.

use std::env;
use std::process::ExitCode;

use tagmq_mpi_tests::{Job, Outcome, Route};

const PARTS: [(&str, fn()); 5] = [
    ("start_up", start_up),
    ("all_to_all", all_to_all),
    ("memory", memory),
    ("requests", requests),
    ("idle_network", idle_network),
];

fn main() -> ExitCode {
    let chosen: Vec<_> = env::args()
        .skip(1)
        .filter(|word| !word.starts_with('-'))
        .collect();
    let names = PARTS.map(|(name, _)| name);
    if let Some(unknown) = chosen.iter().find(|word| !names.contains(&word.as_str())) {
        eprintln!(
            "there is no part named {unknown:?}; the parts are {}",
            names.join(", ")
        );
        return ExitCode::FAILURE;
    }
    for (name, run) in PARTS {
        if chosen.is_empty() || chosen.iter().any(|word| word == name) {
            run();
        }
    }
    ExitCode::SUCCESS
}

fn start_up() {
    heading("start-up to exit, ms", LAYERS);
    for ranks in [2, 16] {
        let runs = alternate(layers(ranks), rounds(), "start_and_exit");
        row(&format!("{ranks} ranks"), &runs, |run| {
            run.elapsed.as_secs_f64() * 1e3
        });
    }
}

fn all_to_all() {
    heading("all-to-all on 16 ranks, us", LAYERS);
    for (bytes, repeats) in [(8, 500), (1024, 300), (65536, 20)] {
        let case = format!("all_to_all bytes={bytes} rounds={repeats}");
        let runs = alternate(layers(16), rounds(), &case);
        row(&format!("{bytes} bytes a pair"), &runs, |run| {
            run.figure("microseconds")
        });
    }
}

fn memory() {
    heading("proportional set size a rank, KiB", LAYERS);
    for ranks in [8, 16, 32, 64, 128] {
        let runs = alternate(layers(ranks), 1, "all_to_all bytes=4096 rounds=10");
        row(&format!("{ranks} ranks, 4 KiB a pair"), &runs, |run| {
            run.figure("KiB")
        });
    }
}

/// ob1's time grows with the square of the count, so it is run only with few.
fn requests() {
    let [tagmq, ob1] = layers(2);
    for (order, is_late) in [("posted", false), ("unexpected", true)] {
        let run = |job: &Job, count: usize| {
            let case = format!("outstanding_requests requests={count} late={is_late}");
            vec![passed(job, &case)]
        };
        let rows = |count: usize, runs| {
            for unit in ["nanoseconds", "bytes"] {
                row(&format!("{count}, {unit} each"), &runs, |run| {
                    run.figure(unit)
                });
            }
        };
        let title = format!("outstanding requests, {order}");
        heading(&title, LAYERS);
        rows(20_000, [run(&tagmq, 20_000), run(&ob1, 20_000)]);
        heading(&title, ["tagmq", "at 100000"]);
        let base = run(&tagmq, 100_000);
        for count in [300_000, 1_000_000] {
            rows(count, [run(&tagmq, count), base.clone()]);
        }
    }
}

/// It takes the best run, since where the two cores lie can matter far more than the network.
fn idle_network() {
    heading("local latency, ns", ["network", "none"]);
    for (name, route) in [("ofi", Route::TwoHosts), ("ucx", Route::TwoHostsUcx)] {
        let Some(spread) = Job::on(route) else {
            continue;
        };
        let jobs = [spread.ranks(3), Job::local().options(["--bind-to", "none"])];
        let figure = |run: &Outcome| run.figure("nanoseconds");
        let best = alternate(jobs, rounds(), "local_round_trips").map(|runs| {
            let by_time = |one: &Outcome, other: &Outcome| figure(one).total_cmp(&figure(other));
            Vec::from_iter(runs.into_iter().min_by(by_time))
        });
        row(&format!("idle {name}"), &best, figure);
    }
}

const LAYERS: [&str; 2] = ["tagmq", "ob1"];

fn layers(ranks: usize) -> [Job; 2] {
    let job = Job::local().ranks(ranks).limit(120);
    let job = job.mca("btl_vader_backing_directory", "/dev/shm");
    let ob1 = "mpirun --mca pml ob1 --mca btl self,vader".split(' ');
    [job.clone(), job.launcher(ob1)]
}

fn rounds() -> usize {
    env::var("ROUNDS").map_or(5, |text| text.parse().expect("ROUNDS is a number"))
}

/// Takes the jobs in turn, so that a change in the machine's load falls on both.
fn alternate(jobs: [Job; 2], rounds: usize, case: &str) -> [Vec<Outcome>; 2] {
    let mut runs = [Vec::new(), Vec::new()];
    for _ in 0..rounds {
        for (job, runs) in jobs.iter().zip(&mut runs) {
            runs.push(passed(job, case));
        }
    }
    runs
}

fn passed(job: &Job, case: &str) -> Outcome {
    let outcome = job.run(&case.split(' ').collect::<Vec<_>>());
    outcome.assert_passed().clone()
}

fn heading(title: &str, [first, second]: [&str; 2]) {
    println!("\n{title:36}{first:>10}{second:>10}{:>8}", "ratio");
}

fn row(label: &str, runs: &[Vec<Outcome>; 2], figure: impl Fn(&Outcome) -> f64) {
    let [first, second] = runs.each_ref().map(|runs| {
        let mut figures: Vec<_> = runs.iter().map(&figure).collect();
        figures.sort_by(f64::total_cmp);
        figures[figures.len() / 2]
    });
    println!("{label:36}{first:10.0}{second:10.0}{:8.2}", first / second);
}
