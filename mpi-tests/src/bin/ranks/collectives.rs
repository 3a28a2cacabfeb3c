//! Collectives, whether tagmq's own or Open MPI's. No wildcard receive may take their messages.

use mpi::collective::SystemOperation;
use mpi::request;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};

use crate::channel::{ANY_SOURCE, ANY_TAG, Mode, channel};
use crate::payload::{Layout, Payload, pattern};
use crate::session::{last, rank, ranks, world};

cases![collectives, nonblocking_collectives];

const BYTES: [usize; 3] = [8, 12_000, 400_000];

fn collectives() {
    let mut bystander = channel(ANY_SOURCE, ANY_TAG).post(BYTES[2]);
    check_collectives(&world());
    bystander.cancel();
    assert!(bystander.wait().cancelled);
}

pub fn check_collectives(comm: &impl Communicator) {
    let (rank, ranks) = (comm.rank(), comm.size());
    let root = comm.process_at_rank(ranks - 1);
    for bytes in BYTES {
        let piece = |from: i32, to: i32| pattern(bytes, (from * ranks + to) as u64);
        let mut shared = piece(rank, 0);
        root.broadcast_into(&mut shared[..]);
        assert!(shared == piece(ranks - 1, 0));

        let mut all = vec![0; bytes * ranks as usize];
        let each = |piece: &dyn Fn(i32) -> Vec<u8>| (0..ranks).flat_map(piece).collect::<Vec<_>>();
        comm.all_gather_into(&piece(rank, 0)[..], &mut all[..]);
        assert!(all == each(&|from| piece(from, 0)));
        comm.all_to_all_into(&each(&|to| piece(rank, to))[..], &mut all[..]);
        assert!(all == each(&|from| piece(from, rank)));

        let (terms, mut sums) = (multiples(bytes, rank + 1), multiples(bytes, 0));
        comm.all_reduce_into(&terms[..], &mut sums[..], SystemOperation::sum());
        assert!(sums == multiples(bytes, (1..=ranks).sum()));
        comm.scan_into(&terms[..], &mut sums[..], SystemOperation::sum());
        assert!(sums == multiples(bytes, (1..=rank + 1).sum()));
    }
}

fn multiples(bytes: usize, factor: i32) -> Vec<i32> {
    (1..=bytes as i32 / 4).map(|index| index * factor).collect()
}

/// Several are in flight at once, and they move on while a rank is blocked in a send.
fn nonblocking_collectives() {
    let comm = world();
    for bytes in BYTES {
        let mut shared = pattern(bytes, rank() as u64);
        let (terms, mut sums) = (multiples(bytes, rank() + 1), multiples(bytes, 0));
        let (own, mut all) = (rank(), vec![0; ranks() as usize]);
        request::scope(|scope| {
            let (root, sum) = (comm.process_at_rank(0), SystemOperation::sum());
            let broadcast = root.immediate_broadcast_into(scope, &mut shared[..]);
            let reduce = comm.immediate_all_reduce_into(scope, &terms[..], &mut sums[..], sum);
            let gather = comm.immediate_all_gather_into(scope, &own, &mut all[..]);
            let barrier = comm.immediate_barrier();
            if rank() == 0 && ranks() > 1 {
                let payload = Payload::filled(Layout::Plain, bytes, 1);
                assert_eq!(channel(last(), 0).send_as(Mode::Synchronous, payload), 0);
            }
            barrier.wait();
            gather.wait();
            reduce.wait();
            broadcast.wait();
        });
        if rank() == last() && ranks() > 1 {
            channel(0, 0).expect(bytes, 1);
        }
        assert!(shared == pattern(bytes, 0));
        assert!(sums == multiples(bytes, (1..=ranks()).sum()));
        assert!(all.into_iter().eq(0..ranks()));
    }
}
