//! What the ranks of `tagmq bench` measure. Each case checks what it receives.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use super::mpi::{ANY_SOURCE, Mpi};

/// How a case's figure is shown.
pub enum Unit {
    Time,
    Bandwidth,
}

/// One row of the table.
pub struct Case {
    pub name: &'static str,
    pub unit: Unit,
    /// Bytes in a message, the depth of a queue, or the rows of a grid.
    pub size: usize,
    run: Run,
}

/// The seconds per message and the time of all rounds, or `None` for wrong data.
type Timed = Option<(f64, Duration)>;
/// Takes a size and a number of rounds.
type Run = fn(&Mpi, usize, u64) -> Timed;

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

const WORDS_PER_LINE: usize = 8;
const SAMPLES: usize = 3;
const SAMPLE: Duration = Duration::from_millis(5);

/// The seconds per message in one job, or `None` for wrong data. The rounds grow until a run is
/// long enough to time, which also warms everything up.
pub fn median(mpi: &Mpi, case: &Case) -> Option<f64> {
    let (mut rounds, mut is_first) = (1, true);
    let mut samples = Vec::new();
    while samples.len() < SAMPLES {
        let (seconds, took) = (case.run)(mpi, case.size, rounds)?;
        // Rank 0's clock decides for both.
        let is_short = mpi.rank == 0 && samples.is_empty() && took < SAMPLE;
        match mpi.sum(is_short.into()) {
            0 if is_first => {}
            0 => samples.push(seconds),
            _ => rounds *= 2,
        }
        is_first = false;
    }
    samples.sort_by(f64::total_cmp);
    Some(samples[SAMPLES / 2])
}

/// One buffer goes back and forth, and each holder adds 1 to its last word.
fn ping_pong(mpi: &Mpi, bytes: usize, rounds: u64) -> Timed {
    let mut data = initial(mpi, bytes / 8);
    let last = data.len() - 1;
    let time = timed(mpi, rounds, 2, |_| {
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
    is_pattern(&data).then_some(time)
}

/// Rank 0 sends windows of messages, each from its own buffer and stamped with the round.
fn stream(mpi: &Mpi, bytes: usize, rounds: u64) -> Timed {
    let (words, window) = (bytes / 8, ((16 << 20) / bytes).min(64));
    let mut data = initial(mpi, words * window);
    let stamp = |message: usize, round: u64| pattern(message * words) ^ (rounds - 1 - round);
    let time = timed(mpi, rounds, window, |round| {
        mpi.batch(|batch| {
            for (index, message) in data.chunks_mut(words).enumerate() {
                if mpi.rank == 0 {
                    message[0] = stamp(index, round);
                    batch.send(&*message, 0);
                } else {
                    batch.receive(message, 0, 0);
                }
            }
        });
        mpi.signal(1);
        (0..window).all(|index| data[index * words] == stamp(index, round))
    })?;
    // The last round's stamps are the pattern's own words.
    is_pattern(&data).then_some(time)
}

fn posted(mpi: &Mpi, depth: usize, rounds: u64) -> Timed {
    deep_queue(mpi, depth, rounds, 0, false)
}

fn posted_to_any(mpi: &Mpi, depth: usize, rounds: u64) -> Timed {
    deep_queue(mpi, depth, rounds, ANY_SOURCE, false)
}

fn unexpected(mpi: &Mpi, depth: usize, rounds: u64) -> Timed {
    deep_queue(mpi, depth, rounds, 0, true)
}

/// Rank 1 receives `depth` tags in order, and rank 0 sends them scattered.
fn deep_queue(mpi: &Mpi, depth: usize, rounds: u64, source: c_int, early: bool) -> Timed {
    // An odd stride visits every tag of a power of two.
    let stride = (depth as f64 * 0.618) as usize | 1;
    let mut data = initial(mpi, depth);
    timed(mpi, rounds, depth, |_| {
        let data = &mut data;
        mpi.batch(|batch| {
            if mpi.rank == 0 {
                if !early {
                    mpi.signal(1);
                }
                for tag in (0..depth).map(|step| step * stride % depth) {
                    batch.send(&data[tag..=tag], tag as c_int);
                }
            }
            if early {
                mpi.signal(0);
            }
        });
        if mpi.rank == 1 {
            data.fill(0);
            mpi.batch(|batch| {
                for (tag, word) in data.chunks_mut(1).enumerate() {
                    batch.receive(word, source, tag as c_int);
                }
                if !early {
                    mpi.signal(1);
                }
            });
        }
        mpi.signal(1);
        is_pattern(data)
    })
}

/// Both ranks send at once. Each writes its data afresh, and reads what arrived.
fn exchange(mpi: &Mpi, bytes: usize, rounds: u64) -> Timed {
    let (mut ours, mut theirs) = (vec![0; bytes / 8], vec![0; bytes / 8]);
    timed(mpi, rounds, 1, |round| {
        let lines = ours.iter_mut().step_by(WORDS_PER_LINE);
        lines.for_each(|word| *word = mark(mpi.rank, round));
        mpi.batch(|batch| {
            batch.receive(&mut theirs[..], mpi.peer, 0);
            batch.send(&ours[..], 0);
        });
        let mut lines = theirs.iter().step_by(WORDS_PER_LINE);
        lines.all(|&word| word == mark(mpi.peer, round))
    })
}

/// Each rank sends its grid's second column, as a derived datatype, to the other's first.
fn halo(mpi: &Mpi, rows: usize, rounds: u64) -> Timed {
    const WIDTH: usize = 34;
    let (mut grid, column) = (vec![0; rows * WIDTH], mpi.column(rows, WIDTH));
    timed(mpi, rounds, 1, |round| {
        for row in grid.chunks_mut(WIDTH) {
            row[1] = mark(mpi.rank, round);
        }
        mpi.batch(|batch| batch.swap(&mut grid, &column, 1, 0));
        grid.chunks(WIDTH)
            .all(|row| row[0] == mark(mpi.peer, round))
    })
}

fn allreduce(mpi: &Mpi, _: usize, rounds: u64) -> Timed {
    timed(mpi, rounds, 1, |round| {
        mpi.sum(mark(mpi.rank, round)) == mark(0, round) + mark(1, round)
    })
}

/// Differs from rank to rank, from round to round, and from zero.
fn mark(rank: c_int, round: u64) -> u64 {
    2 * round + rank as u64 + 1
}

/// Times rounds of so many `messages` each, unless one returns false.
fn timed(mpi: &Mpi, rounds: u64, messages: usize, round: impl FnMut(u64) -> bool) -> Timed {
    mpi.signal(0);
    mpi.signal(1);
    let start = Instant::now();
    let (is_right, took) = ((0..rounds).all(round), start.elapsed());
    is_right.then(|| (took.as_secs_f64() / rounds as f64 / messages as f64, took))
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
