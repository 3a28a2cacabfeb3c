//! Times the library between two processes on one host, beside the same round trip through MPI on
//! tagmq. It prints the table of `docs/performance.md`, and fails if a ratio is above the ceiling.
//!
//!     make && cargo bench --no-default-features --bench round_trip
//!
//! `TAGMQ` names the program, and `ROUNDS` says how often each side runs. It needs `mpicc`.

#[path = "../examples/pair/mod.rs"]
mod pair;

use std::error::Error;
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, mem};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tagmq::{Endpoint, MemoryKey, Peer};

const SIZES: [usize; 3] = [8, 64 << 10, 1 << 20];
const CEILING: f64 = 1.25;

/// Each figure is the median of this many batches, as in `round_trip.c`.
const BATCHES: usize = 21;

const IS_TIMING: &str = "TAGMQ_BENCH_IS_TIMING";

fn main() -> pair::Outcome {
    if env::var_os(IS_TIMING).is_some() {
        return pair::run(time, answer);
    }
    // `cargo test --benches` only checks that it builds.
    if !env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let program = folder.path().join("round_trip");
    let mut compile = Command::new("mpicc");
    compile.args(["-O2", "benches/round_trip.c", "-o"]);
    figures(compile.arg(&program))?;

    let mut mpi = Command::new(env::var_os("TAGMQ").unwrap_or("target/release/tagmq".into()));
    mpi.args(["run", "-n", "2", "--bind-to", "core"])
        .arg(&program);
    mpi.args(SIZES.map(|size| size.to_string()));
    let mut library = Command::new(env::current_exe()?);
    library.env(IS_TIMING, "1");

    // The sides take turns, since a machine's speed drifts.
    let rounds = env::var("ROUNDS").map_or(Ok(7), |rounds| rounds.parse())?;
    let rounds = (0..rounds.max(1)).map(|_| Ok((figures(&mut mpi)?, figures(&mut library)?)));
    let rounds = rounds.collect::<Result<Vec<_>, Box<dyn Error>>>()?;

    println!("| Bytes | Through MPI | Library | Ratio | Active message and reply | Put | Get |");
    println!("|--:|--:|--:|--:|--:|--:|--:|");
    let mut worst = 0.0_f64;
    for (row, size) in SIZES.into_iter().enumerate() {
        let mpi = median(rounds.iter().map(|(mpi, _)| mpi[row]));
        let [tagged, active, put, get] =
            [0, 1, 2, 3].map(|column| median(rounds.iter().map(|(_, it)| it[4 * row + column])));
        let ratio = median(rounds.iter().map(|(mpi, ours)| ours[4 * row] / mpi[row]));
        println!(
            "| {size} | {mpi:.0} | {tagged:.0} | {ratio:.2} | {active:.0} | {put:.0} | {get:.0} |"
        );
        worst = worst.max(ratio);
    }
    match worst <= CEILING {
        true => Ok(()),
        false => Err(format!("a round trip took over {CEILING} times that through MPI").into()),
    }
}

/// Runs a command that prints a number on each line.
fn figures(command: &mut Command) -> Result<Vec<f64>, Box<dyn Error>> {
    let name = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.map_err(|error| format!("{name} could not start: {error}"))?;
    if !output.status.success() {
        return Err(format!("{name} failed ({})", output.status).into());
    }
    let lines = str::from_utf8(&output.stdout)?.lines();
    Ok(lines.map(str::parse).collect::<Result<_, _>>()?)
}

fn time(endpoint: &Endpoint, peer: Peer) -> pair::Outcome {
    bind(0)?;
    let replies = endpoint.domain().counter();
    let count = replies.clone();
    endpoint.set_handler(0, move |_| count.add(1));
    for size in SIZES {
        let (_, key) = endpoint.receive_vec(Some(peer), 0, 0).wait()?;
        let key = MemoryKey::from_bytes(key[..].try_into()?);
        measure(size, |buffer| {
            let (_, room) = endpoint.send(peer, 0, buffer).wait()?;
            endpoint.receive(Some(peer), 0, u64::MAX, room).wait()
        })?;
        measure(size, |buffer| {
            let next = replies.value() + 1;
            let sent = endpoint.send_active(peer, 0, buffer).wait();
            while replies.value() < next && sent.is_ok() {
                endpoint.domain().progress();
            }
            sent
        })?;
        measure(size, |buffer| endpoint.put(peer, key, 0, buffer).wait())?;
        measure(size, |buffer| endpoint.get(peer, key, 0, buffer).wait())?;
        endpoint.send(peer, 0, Vec::new()).wait()?;
    }
    Ok(())
}

fn answer(endpoint: &Endpoint, peer: Peer) -> pair::Outcome {
    bind(1)?;
    endpoint.set_handler(0, |mut message| {
        let data = mem::take(&mut message.data);
        _ = message.reply(0, data);
    });
    for size in SIZES {
        let memory = endpoint.register(vec![1; size])?;
        (endpoint.send(peer, 0, memory.key().to_bytes().into())).wait()?;
        let mut buffer = vec![1; size];
        for _ in 0..BATCHES * trips(size) {
            (_, buffer) = endpoint.receive(Some(peer), 0, u64::MAX, buffer).wait()?;
            (_, buffer) = endpoint.send(peer, 0, buffer).wait()?;
        }
        // The rest is served during this wait.
        endpoint.receive_vec(Some(peer), 0, 0).wait()?;
    }
    Ok(())
}

fn trips(size: usize) -> usize {
    8 + (20 << 20) / (size + 4096)
}

/// Prints the nanoseconds for one trip.
fn measure(
    size: usize,
    mut trip: impl FnMut(Vec<u8>) -> Result<(tagmq::Status, Vec<u8>), tagmq::Failure>,
) -> pair::Outcome {
    let (mut buffer, mut times) = (vec![1; size], Vec::new());
    for _ in 0..BATCHES {
        let start = Instant::now();
        for _ in 0..trips(size) {
            (_, buffer) = trip(buffer)?;
        }
        times.push(start.elapsed().as_secs_f64() * 1e9 / trips(size) as f64);
    }
    println!("{}", median(times.into_iter()));
    Ok(())
}

fn median(figures: impl Iterator<Item = f64>) -> f64 {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// Takes one of the allowed processors, as `mpirun` does for a rank.
fn bind(rank: usize) -> pair::Outcome {
    let allowed = sched_getaffinity(None)?;
    let mut processors = (0..CpuSet::MAX_CPU).filter(|&it| allowed.is_set(it));
    let mut ours = CpuSet::new();
    ours.set(processors.nth(rank).ok_or("this needs two processors")?);
    Ok(sched_setaffinity(None, &ours)?)
}
