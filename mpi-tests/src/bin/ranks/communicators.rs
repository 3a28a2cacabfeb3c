//! Communicators other than the world.

use mpi::ffi;
use mpi::raw::FromRaw;
use mpi::topology::{Color, InterCommunicator, MergeOrder, SimpleCommunicator};
use mpi::traits::{AsRaw, Communicator, CommunicatorCollectives};

use crate::channel::{ANY_SOURCE, ANY_TAG, Channel};
use crate::collectives::check_collectives;
use crate::payload::SIZES;
use crate::request::{Request, Status, null_request};
use crate::session::{argument, neighbours, rank, ranks, world};

cases![
    intercommunicators,
    renumbered_ranks,
    many_communicators,
    nonblocking_duplicate,
    communicator_freed_with_requests_pending,
    reused_context_starts_empty,
];

fn intercommunicators() {
    // The groups are unequal, so that a rank taken from the wrong one shows.
    let (half, remote_leader) = split_off_rank_0();
    let inter = new_intercommunicator(|made| {
        // SAFETY: the handles are valid, and the result is writable.
        unsafe {
            ffi::MPI_Intercomm_create(half.as_raw(), 0, world().as_raw(), remote_leader, 1, made)
        }
    });
    exchange_with_remote_group(&inter);
    let order = if rank() == 0 {
        MergeOrder::High
    } else {
        MergeOrder::Low
    };
    check_collectives(&inter.merge(order));
}

/// This rank's group, and the world rank of the other group's leader.
pub fn split_off_rank_0() -> (SimpleCommunicator, i32) {
    let is_first = i32::from(rank() == 0);
    let half = world().split_by_color(Color::with_value(is_first));
    (half.unwrap(), is_first)
}

pub fn new_intercommunicator(make: impl FnOnce(&mut ffi::MPI_Comm) -> i32) -> InterCommunicator {
    let mut made = world().as_raw();
    assert_eq!(make(&mut made), 0);
    // SAFETY: the call has replaced the handle with a new one, which nothing else owns.
    unsafe { InterCommunicator::try_from_raw(made) }.unwrap()
}

/// Every rank sends every size to every rank of the other group.
pub fn exchange_with_remote_group(inter: &InterCommunicator) {
    for (tag, bytes) in (0..).zip(SIZES) {
        let start = |to| Channel::on(inter, to, tag).start(bytes, inter.rank() as u64);
        let mut sends: Vec<_> = (0..inter.remote_size()).map(start).collect();
        let receive = |_| {
            let mut receive = Channel::on(inter, ANY_SOURCE, tag).post(bytes);
            let status = receive.wait();
            status.assert_delivered(&receive.payload, bytes, status.source as u64);
            status.source
        };
        let mut sources: Vec<_> = (0..inter.remote_size()).map(receive).collect();
        sources.sort_unstable();
        assert!(sources.into_iter().eq(0..inter.remote_size()));
        sends.iter_mut().for_each(Request::finish);
    }
}

/// Disjoint communicators share a context id, and their ranks are not the world's.
fn renumbered_ranks() {
    let parity = Color::with_value(rank() % 2);
    check_collectives(&world().split_by_color_with_key(parity, -rank()).unwrap());
    let all = Color::with_value(0);
    let reversed = world().split_by_color_with_key(all, -rank()).unwrap();
    let [to, from] = <[_; 2]>::from(neighbours()).map(|peer| ranks() - 1 - peer);
    let mut send = Channel::on(&reversed, to, 0).start(40, 1);
    let status = Channel::on(&reversed, ANY_SOURCE, 0).expect(40, 1);
    assert_eq!(status.source, from);
    send.finish();
}

/// Messages that differ only by their communicator stay apart.
fn many_communicators() {
    let (to, from) = neighbours();
    let duplicate = |seed| (seed, world().duplicate());
    let comms: Vec<_> = (0..argument("communicators", 200)).map(duplicate).collect();
    let start = |(seed, comm): &(u64, _)| Channel::on(comm, to, 0).start(8, *seed);
    let mut sends: Vec<_> = comms.iter().map(start).collect();
    for (seed, comm) in comms.iter().rev() {
        let source = [from, ANY_SOURCE][*seed as usize % 2];
        Channel::on(comm, source, ANY_TAG).expect(8, *seed);
    }
    sends.iter_mut().for_each(Request::finish);
}

/// MPI_Comm_idup adds its communicator from inside a progress call, here that of a receive.
fn nonblocking_duplicate() {
    let (mut made, mut request) = (world().as_raw(), null_request());
    // SAFETY: both results stay in place until the wait below.
    unsafe { ffi::MPI_Comm_idup(world().as_raw(), &mut made, &mut request) };
    crate::messages::ring();
    // SAFETY: the request is valid, and the status is writable.
    Status::of(|status| unsafe { ffi::MPI_Wait(&mut request, status) });
    // SAFETY: the communicator is complete, and nothing else owns it.
    check_collectives(&unsafe { SimpleCommunicator::from_raw(made) });
}

/// The last reference to the communicator then goes inside a completion.
fn communicator_freed_with_requests_pending() {
    let (to, from) = neighbours();
    for bytes in SIZES {
        let comm = world().duplicate();
        let mut receive = Channel::on(&comm, from, 0).post(bytes);
        drop(Channel::on(&comm, to, 0).start(bytes, 1));
        drop(comm);
        receive.expect(bytes, 1);
    }
}

/// Open MPI gives a freed communicator's id to the next one. What was left on it must not follow.
fn reused_context_starts_empty() {
    let (to, from) = neighbours();
    let old = world().duplicate();
    Channel::on(&old, to, 0).send(8, 1);
    Channel::on(&old, from, 0).probe();
    drop(old);
    world().barrier();
    let new = world().duplicate();
    Channel::on(&new, to, 0).send(8, 2);
    Channel::on(&new, from, 0).expect(8, 2);
}
