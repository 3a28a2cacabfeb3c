//! What the ranks of `tagmq bench` measure. Each case checks what it receives.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use tagmq::internals::transport::Fault;

use super::MARK;
use super::mpi::{ANY_SOURCE, Mpi};

pub enum Unit {
    Time,
    Bandwidth,
}

pub struct Case {
    pub name: &'static str,
    pub unit: Unit,
    /// Bytes in a message, the depth of a queue, or the rows of a grid.
    pub size: usize,
    run: Run,
}

/// Given a size and a number of rounds, returns seconds per message, or `None` for wrong data.
type Run = fn(&Mpi, usize, u64) -> Option<f64>;

#[rustfmt::skip]
pub const CASES: [Case; 11] = [
    case("latency, 8 B",                         Unit::Time,      8,        ping_pong),
    case("latency, 4 KiB",                       Unit::Time,      4 << 10,  ping_pong),
    case("gap between messages, 8 B",            Unit::Time,      8,        stream),
    case("bandwidth, 64 KiB",                    Unit::Bandwidth, 64 << 10, stream),
    case("bandwidth, 4 MiB",                     Unit::Bandwidth, 4 << 20,  stream),
    case("matching, 4096 posted",                Unit::Time,      4096,     posted),
    case("matching, 4096 posted to any source",  Unit::Time,      4096,     posted_to_any),
    case("matching, 4096 unexpected",            Unit::Time,      4096,     unexpected),
    case("exchange, 8 KiB each way",             Unit::Time,      8 << 10,  exchange),
    case("halo, a column of 256 words",          Unit::Time,      256,      halo),
    case("allreduce, 8 B",                       Unit::Time,      8,        allreduce),
];

const fn case(name: &'static str, unit: Unit, size: usize, run: Run) -> Case {
    Case {
        name,
        unit,
        size,
        run,
    }
}

/// Above every tag of the cases, and within what any MPI allows.
const CONTROL: c_int = 32767;
const WORDS_PER_LINE: usize = 8;
const SAMPLES: usize = 5;
const SHORTEST_SAMPLE: Duration = Duration::from_millis(20);

pub fn rank(libmpi: &std::path::Path) -> Result<(), Fault> {
    let mpi = Mpi::init(libmpi)?;
    for case in &CASES {
        let seconds = median(&mpi, case).ok_or_else(|| {
            Fault::new(
                format!("rank {} received wrong data in \"{}\"", mpi.rank, case.name),
                "do not rely on this layer, and report the fault with the output of `tagmq info`",
            )
        })?;
        if mpi.rank == 0 {
            println!("{MARK} {seconds:e}");
        }
    }
    mpi.finalize();
    Ok(())
}

/// Doubles the rounds until a sample is long enough to time, which also warms everything up.
fn median(mpi: &Mpi, case: &Case) -> Option<f64> {
    let mut rounds = 1;
    let mut samples = Vec::new();
    while samples.len() < SAMPLES {
        let start = Instant::now();
        let seconds = (case.run)(mpi, case.size, rounds)?;
        let mut is_long = [u64::from(start.elapsed() >= SHORTEST_SAMPLE && rounds > 1)];
        // Rank 0's clock decides for both.
        match mpi.rank {
            0 => mpi.send(&is_long, CONTROL),
            _ => mpi.receive(&mut is_long, CONTROL),
        }
        if is_long == [1] {
            samples.push(seconds);
        } else {
            rounds *= 2;
            samples.clear();
        }
    }
    samples.sort_by(f64::total_cmp);
    Some(samples[SAMPLES / 2])
}

/// One buffer goes back and forth, and each holder adds 1 to its last word.
fn ping_pong(mpi: &Mpi, bytes: usize, rounds: u64) -> Option<f64> {
    let mut data = initial(mpi, bytes / 8);
    let last = data.len() - 1;
    let seconds = timed(mpi, rounds, |_| {
        if mpi.rank == 1 {
            mpi.receive(&mut data, 0);
        }
        data[last] = data[last].wrapping_add(1);
        mpi.send(&data, 0);
        if mpi.rank == 0 {
            mpi.receive(&mut data, 0);
        }
        true
    })?;
    data[last] = data[last].wrapping_sub(2 * rounds);
    is_pattern(&data).then_some(seconds / 2.0)
}

/// Rank 0 sends windows of messages, each from its own buffer and stamped with the round.
fn stream(mpi: &Mpi, bytes: usize, rounds: u64) -> Option<f64> {
    let (words, window) = (bytes / 8, ((16 << 20) / bytes).min(64));
    let mut data = initial(mpi, words * window);
    let stamp = |message: usize, round: u64| pattern(message * words) ^ (rounds - 1 - round);
    let seconds = timed(mpi, rounds, |round| {
        mpi.batch(|batch| {
            for (index, message) in data.chunks_mut(words).enumerate() {
                if mpi.rank == 0 {
                    message[0] = stamp(index, round);
                    batch.send(message, 0);
                } else {
                    batch.receive(message, 0, 0);
                }
            }
        });
        signal(mpi, 1);
        (0..window).all(|index| data[index * words] == stamp(index, round))
    })?;
    // The last round's stamps are the pattern's own words.
    is_pattern(&data).then_some(seconds / window as f64)
}

fn posted(mpi: &Mpi, depth: usize, rounds: u64) -> Option<f64> {
    deep_queue(mpi, depth, rounds, 0, false)
}

fn posted_to_any(mpi: &Mpi, depth: usize, rounds: u64) -> Option<f64> {
    deep_queue(mpi, depth, rounds, ANY_SOURCE, false)
}

fn unexpected(mpi: &Mpi, depth: usize, rounds: u64) -> Option<f64> {
    deep_queue(mpi, depth, rounds, 0, true)
}

/// Rank 1 receives `depth` tags in order, and rank 0 sends them scattered.
fn deep_queue(mpi: &Mpi, depth: usize, rounds: u64, source: c_int, early: bool) -> Option<f64> {
    // An odd stride visits every tag of a power of two.
    let stride = (depth as f64 * 0.618) as usize | 1;
    let mut data = initial(mpi, depth);
    let seconds = timed(mpi, rounds, |_| {
        let data = &mut data;
        mpi.batch(|batch| {
            if mpi.rank == 0 {
                if !early {
                    signal(mpi, 1);
                }
                for tag in (0..depth).map(|step| step * stride % depth) {
                    batch.send(&data[tag..=tag], tag as c_int);
                }
            }
            if early {
                signal(mpi, 0);
            }
        });
        if mpi.rank == 1 {
            data.fill(0);
            mpi.batch(|batch| {
                for (tag, word) in data.chunks_mut(1).enumerate() {
                    batch.receive(word, source, tag as c_int);
                }
                if !early {
                    signal(mpi, 1);
                }
            });
        }
        signal(mpi, 1);
        is_pattern(data)
    })?;
    Some(seconds / depth as f64)
}

/// Both ranks send at once. Each writes its data afresh, and reads what arrived.
fn exchange(mpi: &Mpi, bytes: usize, rounds: u64) -> Option<f64> {
    let (mut ours, mut theirs) = (vec![0; bytes / 8], vec![0; bytes / 8]);
    timed(mpi, rounds, |round| {
        let lines = ours.iter_mut().step_by(WORDS_PER_LINE);
        lines.for_each(|word| *word = mark(mpi.rank, round));
        mpi.batch(|batch| {
            batch.receive(&mut theirs, mpi.peer, 0);
            batch.send(&ours, 0);
        });
        let mut lines = theirs.iter().step_by(WORDS_PER_LINE);
        lines.all(|&word| word == mark(mpi.peer, round))
    })
}

/// Each rank sends its grid's second column, as a derived datatype, to the other's first.
fn halo(mpi: &Mpi, rows: usize, rounds: u64) -> Option<f64> {
    const WIDTH: usize = 34;
    let (mut grid, column) = (vec![0; rows * WIDTH], mpi.column(rows, WIDTH));
    timed(mpi, rounds, |round| {
        for row in grid.chunks_mut(WIDTH) {
            row[1] = mark(mpi.rank, round);
        }
        mpi.batch(|batch| batch.swap(&mut grid, &column, 1, 0));
        grid.chunks(WIDTH)
            .all(|row| row[0] == mark(mpi.peer, round))
    })
}

fn allreduce(mpi: &Mpi, _: usize, rounds: u64) -> Option<f64> {
    timed(mpi, rounds, |round| {
        mpi.sum(mark(mpi.rank, round)) == mark(0, round) + mark(1, round)
    })
}

/// Differs from rank to rank, from round to round, and from zero.
fn mark(rank: c_int, round: u64) -> u64 {
    2 * round + rank as u64 + 1
}

/// Returns the seconds per round, unless a round returns false.
fn timed(mpi: &Mpi, rounds: u64, round: impl FnMut(u64) -> bool) -> Option<f64> {
    signal(mpi, 0);
    signal(mpi, 1);
    let start = Instant::now();
    let is_right = (0..rounds).all(round);
    is_right.then(|| start.elapsed().as_secs_f64() / rounds as f64)
}

/// The other rank waits until rank `from` has come this far.
fn signal(mpi: &Mpi, from: c_int) {
    match mpi.rank == from {
        true => mpi.send(&[0], CONTROL),
        false => mpi.receive(&mut [0], CONTROL),
    }
}

/// Rank 0 starts with the pattern, and rank 1 with every word wrong.
fn initial(mpi: &Mpi, words: usize) -> Vec<u64> {
    (0..words).map(|at| pattern(at) ^ mpi.rank as u64).collect()
}

fn is_pattern(data: &[u64]) -> bool {
    data.iter()
        .enumerate()
        .all(|(at, &word)| word == pattern(at))
}

fn pattern(at: usize) -> u64 {
    (at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
