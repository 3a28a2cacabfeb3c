//! What a call costs on machines that are too large to time, against the usual algorithms.
//!
//! Those are what Open MPI picks: recursive doubling, binomial trees and Bruck's algorithm for short
//! data, and rings, halving or pairwise exchange for long. Pass `--nocapture` for the table.

use tagmq::internals::coll::{Kind, Kind::*, Lane};

use crate::cases::{Case, edges};
use crate::world::{Comm, Program, World};

const LINE: usize = 64;

#[derive(Clone, Copy, Debug)]
struct Cost {
    /// Network flights in a row.
    flights: usize,
    /// Of the busiest host, in its busier direction.
    messages: usize,
    bytes: usize,
    /// The lines that the busiest member shares with others on its host.
    lines: usize,
}

fn measure(comm: &Comm<'_>, case: Case) -> Cost {
    let (world, size) = (comm.world, comm.teams.len());
    // A post or a read takes a line for the stamp, and one in sixteen a line of receipts.
    let lines = |process: usize| {
        let traffic = world.processes[process].traffic();
        (traffic.posts_and_reads * 17 / 16 + traffic.bytes / LINE as u64) as usize
    };
    let before = Vec::from_iter((0..size).map(lines));
    world.network.borrow_mut().loads.fill(Default::default());
    let program = |rank: usize| -> Program<'_> {
        let turn = case.take_turn(comm, rank, Lane::Blocking);
        Box::pin(async move { (case.perform(comm, rank, turn, &edges(0, 1)).await).unwrap() })
    };
    let flights = world.run_in_flights((0..size).map(program).collect());
    let network = world.network.borrow();
    assert_eq!(network.local_messages, 0, "{case:?}");
    let most = |of: &dyn Fn(usize) -> [usize; 2]| (0..network.loads.len()).flat_map(of).max();
    Cost {
        flights,
        messages: most(&|host| network.loads[host].messages).unwrap(),
        bytes: most(&|host| network.loads[host].bytes).unwrap(),
        lines: (0..size).map(|it| lines(it) - before[it]).max().unwrap(),
    }
}

/// With ranks that fill the hosts in order, which suits those algorithms best.
fn usual(case: Case, widths: &[usize]) -> Cost {
    let (size, widest) = (widths.iter().sum::<usize>(), *widths.iter().max().unwrap());
    let log = |count: usize| count.next_power_of_two().ilog2() as usize;
    let (len, rounds, remote) = (case.len, log(size), size - widest);
    // Without a power of two, doubling takes a round before and a round after.
    let extra = if size.is_power_of_two() { 0 } else { 1 };
    let far = log(size.div_ceil(widest).max(widths.len())) + extra;
    // A message takes a line, besides its payload, at each end.
    let cost = |flights, messages, bytes, handled: usize, handled_bytes: usize| Cost {
        flights,
        messages,
        bytes,
        lines: handled + handled_bytes / LINE,
    };
    let is_short = len <= 1 << 10;
    match case.kind {
        Barrier | Allreduce | Scan if is_short => cost(
            rounds + extra,
            widest * far,
            widest * far * len,
            2 * rounds,
            2 * rounds * len,
        ),
        Bcast | Reduce if is_short => cost(rounds, rounds, rounds * len, rounds, rounds * len),
        // Halving, and then gathering what each has.
        Bcast | Reduce | Allreduce => cost(
            2 * rounds + extra,
            2 * widest * far,
            (2 + extra) * len,
            4 * rounds,
            4 * len,
        ),
        Gather | Scatter if is_short => cost(rounds, rounds, size * len, rounds, size * len),
        Allgather | ReduceScatterBlock if is_short => cost(
            rounds + extra,
            widest * far,
            widest * size * len,
            2 * rounds,
            2 * size * len,
        ),
        Allgather | ReduceScatterBlock => cost(size, size, size * len, 2 * size, 2 * size * len),
        Alltoall if len <= 128 => {
            let bytes = rounds * size / 2 * len;
            cost(
                rounds,
                widest * rounds,
                widest * bytes,
                2 * rounds,
                2 * bytes,
            )
        }
        _ => cost(
            size,
            widest * remote,
            widest * remote * len,
            2 * size,
            2 * size * len,
        ),
    }
}

fn compare(widths: &[usize], calls: &[(Kind, usize)]) {
    let world = World::of(widths);
    world.network.borrow_mut().longest_eager = usize::MAX;
    let comm = world.everybody();
    for &(kind, len) in calls {
        let case = Case {
            is_checked: false,
            ..Case::new(kind, len)
        };
        let (ours, usual) = (measure(&comm, case), usual(case, widths));
        let (size, hosts) = (comm.teams.len(), widths.len());
        println!("{size} on {hosts}, {kind:?} of {len}:\n  ours  {ours:?}\n  usual {usual:?}");
        // Bytes are spent to save flights, up to what a flight is worth on a fast network.
        let spare_bytes = 32 << 10;
        // Some calls read from each member of the host in one go, since those misses overlap where
        // the usual algorithms' rounds come one after another.
        let spare_lines = match kind {
            Barrier | Bcast | Scan | Allgather => 8,
            Allreduce | Reduce if len <= LINE => 8,
            _ => 128 + 3 * widths.iter().max().unwrap(),
        };
        assert!(ours.flights <= usual.flights);
        assert!(ours.messages <= 2 * usual.messages);
        assert!(ours.bytes <= 2 * usual.bytes + spare_bytes);
        assert!(ours.lines <= usual.lines * 3 / 2 + spare_lines);
    }
}

fn uneven(size: usize, pattern: &[usize]) -> Vec<usize> {
    let mut left = size;
    let widths = pattern.iter().cycle().map(|&width| {
        let width = width.min(left);
        left -= width;
        width
    });
    widths.take_while(|&width| width > 0).collect()
}

const SHORT: [(Kind, usize); 7] = [
    (Barrier, 0),
    (Allreduce, 8),
    (Reduce, 8),
    (Bcast, 8),
    (Scan, 8),
    (Gather, 8),
    (Scatter, 8),
];

#[test]
fn short_calls_on_4096_ranks() {
    for widths in [vec![128; 32], uneven(4096, &[256, 1, 37, 100])] {
        compare(&widths, &SHORT);
    }
}

#[test]
fn short_calls_on_hosts_of_one_or_a_few() {
    for widths in [vec![1; 500], uneven(300, &[3, 2]), vec![256]] {
        compare(&widths, &SHORT);
    }
}

#[test]
fn long_data() {
    for widths in [
        vec![32; 4],
        vec![1; 48],
        uneven(100, &[40, 3, 17]),
        vec![128],
    ] {
        let calls = [Allreduce, Reduce, Bcast].map(|kind| [(kind, 8 << 10), (kind, 256 << 10)]);
        compare(&widths, calls.as_flattened());
    }
}

#[test]
fn blocks_for_every_member() {
    for widths in [vec![16; 4], vec![1; 50], uneven(60, &[20, 3, 7]), vec![64]] {
        let calls = [Allgather, ReduceScatterBlock, Alltoall].map(|it| [(it, 8), (it, 4200)]);
        compare(&widths, calls.as_flattened());
    }
}
