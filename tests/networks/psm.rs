//! What only PSM2 and PSM have to get right, on the real libraries without an adapter.

use std::fs;
use std::time::Duration;

use rstest::rstest;
use tagmq::Settings;
use tagmq::internals::transport::{Kind, Opening, WorkerId, network};

use crate::job::{self, Board, Fabric, PATIENCE};
use crate::rank::{Rank, pattern, peer};

pub const PSM2: Fabric = Fabric {
    kind: Kind::Psm2,
    settings: &[],
    environment: &[],
    rig: &["rigs/psm-env", "psm2"],
    has_bulk: true,
    detects_death: true,
};

pub const PSM: Fabric = Fabric {
    kind: Kind::Psm,
    rig: &["rigs/psm-env", "psm"],
    ..PSM2
};

#[rstest]
#[case::a_second_endpoint_is_refused(1, a_second_endpoint_is_refused)]
#[case::a_process_can_open_again(2, a_process_can_open_again)]
#[case::a_silent_peer_fails_the_connection(2, a_silent_peer_fails_the_connection)]
#[case::a_peer_that_stalls_in_bulk_blocks_nothing(2, a_peer_that_stalls_in_bulk_blocks_nothing)]
fn lives(#[case] ranks: usize, #[case] scenario: fn(Rank), #[values(PSM2, PSM)] fabric: Fabric) {
    job::run(fabric, ranks, scenario);
}

/// Over shm the libraries finish a send at once, unless they are made to use rendezvous. On an
/// adapter, sends that finish late and out of order are usual.
#[test]
fn records_that_the_library_holds_keep_their_order() {
    let environment = &[("PSM_MQ_RNDV_SHM_THRESH", "2048")];
    job::run(Fabric { environment, ..PSM }, 2, |mut rank| {
        rank.greet_all();
        let other = 1 - rank.index;
        let sizes = [3000, 8, 8000, 8, 5000].repeat(100);
        if rank.index == 0 {
            rank.board.wait("asleep");
            rank.send(other, sizes[0]);
            assert!(!rank.settles_soon());
            rank.board.post("held", &[]);
        } else {
            rank.board.post("asleep", &[]);
            rank.board.wait("held");
            rank.send(other, sizes[0]);
        }
        sizes[1..].iter().for_each(|&size| rank.send(other, size));
        rank.until("all records", |rank| rank.heard(other) == sizes);
        rank.finish();
    });
}

#[test]
fn psm2_copies_across_processes_only_if_allowed() {
    let fabric = Fabric {
        settings: &[("single_copy", "off")],
        has_bulk: false,
        ..PSM2
    };
    job::run(fabric, 2, crate::bulk_lands_in_its_own_buffer);
}

#[test]
fn psm2_opens_a_second_endpoint_if_told_to() {
    let fabric = Fabric {
        environment: &[("PSM2_MULTI_EP", "1")],
        ..PSM2
    };
    job::run(fabric, 1, |rank| {
        let second = Rank::open(rank.fabric, 0, 1);
        second.finish();
        rank.finish();
    });
}

fn a_second_endpoint_is_refused(rank: Rank) {
    let opening = Opening {
        settings: &Settings::default(),
        worker: WorkerId::random(),
        job_key: [7; 16],
        ranks: 1,
        local_rank: 0,
        local_ranks: 1,
        is_oversubscribed: false,
    };
    let fault = network::open(rank.fabric.kind, &opening).err().unwrap();
    assert!(fault.cause.contains("no further endpoint"), "{fault}");
    assert!(fault.remedy.contains("one domain"), "{fault}");
    rank.finish();
}

fn a_process_can_open_again(mut rank: Rank) {
    let (fabric, index, other) = (rank.fabric, rank.index, 1 - rank.index);
    let board = Board::of_this_job();
    let meet = |name: &str| {
        board.post(&format!("{name}-{index}"), &[]);
        board.wait(&format!("{name}-{other}"));
    };
    rank.greet_all();
    rank.finish();
    meet("closed");
    let mut rank = Rank::open(fabric, index, 2);
    meet("reopened");
    rank.connect_pair();
    rank.send(other, 100);
    rank.until("the record", |rank| rank.heard(other) == [100]);
    assert!(rank.close(PATIENCE));
}

fn a_silent_peer_fails_the_connection(mut rank: Rank) {
    if rank.index == 0 {
        let (culprit, fault) = rank.try_connect(&[1]).unwrap_err();
        assert_eq!(culprit, peer(1));
        assert!(fault.remedy.contains("connect_timeout"), "{fault}");
        rank.board.post("failed", &[]);
        // PSM2 aborts on finding a request from a local peer that has gone.
        rank.board.wait("woken");
    } else {
        rank.board.wait("failed");
        rank.poll();
        rank.board.post("woken", &[]);
    }
    assert!(rank.close(Duration::ZERO));
}

/// The receiver polls just enough to accept the first fragments, which PSM's shm device then stages
/// in the receiver's queue.
fn a_peer_that_stalls_in_bulk_blocks_nothing(mut rank: Rank) {
    rank.greet_all();
    let (board, index) = (Board::of_this_job(), rank.index);
    let mut buffers = [900 << 10, 32 << 20].map(|size| pattern(0, size));
    if rank.index == 0 {
        rank.send_bulk(1, 0, &buffers[0]);
        rank.send_bulk(1, 1, &buffers[1]);
        board.post("offered", &[]);
        board.wait("accepted");
        rank.poll_for(Duration::from_millis(50));
        rank.send(1, 8);
        board.post("returned", &[]);
    } else {
        for (transfer, buffer) in buffers.iter_mut().enumerate() {
            assert!(rank.receive_bulk(0, transfer, buffer));
        }
        board.wait("offered");
        rank.poll();
        rank.poll();
        board.post("accepted", &[]);
        board.wait("returned");
    }
    let files = library_files();
    assert!(!files.is_empty());
    rank.close(Duration::ZERO);
    board.post(&format!("closed-{index}"), &[]);
    board.wait(&format!("closed-{}", 1 - index));
    assert!(files.iter().all(|file| !fs::exists(file).unwrap()));
}

/// The files in `/dev/shm` that this process has mapped, or had when they were removed.
fn library_files() -> Vec<String> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let files = maps.split_whitespace();
    let files = files.filter(|word| word.starts_with("/dev/shm/psm"));
    files.map(String::from).collect()
}
