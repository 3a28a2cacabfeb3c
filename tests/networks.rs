//! What every network must do, tried on the real libraries over loopback.

#[path = "networks/job.rs"]
mod job;
#[path = "networks/psm.rs"]
mod psm;
#[path = "networks/rank.rs"]
mod rank;

use std::thread::sleep;
use std::time::{Duration, Instant};

use job::Fabric;
use psm::{PSM, PSM2};
use rank::{CONNECT_TIMEOUT, Rank, pattern, peer};
use rstest::rstest;
use tagmq::internals::Region;
use tagmq::internals::engine::{Loss, Moved, Offer, OfferKey, TransferId};
use tagmq::internals::transport::network::Contact;
use tagmq::internals::transport::{Kind, WorkerId};

const OFI_NET: Fabric = ofi(&[("ofi_provider", "net")]);
const OFI_TCP: Fabric = ofi(&[("ofi_provider", "tcp")]);
const OFI_UDP: Fabric = Fabric {
    has_bulk: false,
    ..ofi(&[("ofi_provider", "udp")])
};

const UCX: Fabric = Fabric {
    kind: Kind::Ucx,
    settings: &[],
    environment: &[("UCX_NET_DEVICES", "lo")],
    rig: &[],
    has_bulk: true,
    detects_death: true,
};

const fn ofi(settings: &'static [(&str, &str)]) -> Fabric {
    Fabric {
        kind: Kind::Ofi,
        settings,
        environment: &[
            ("FI_NET_IFACE", "lo"),
            ("FI_TCP_IFACE", "lo"),
            ("FI_UDP_IFACE", "lo"),
        ],
        rig: &[],
        has_bulk: true,
        detects_death: true,
    }
}

#[rstest]
#[case::records_arrive_in_order(2, records_arrive_in_order)]
#[case::everyone_connects_at_once(6, everyone_connects_at_once)]
#[case::records_wait_for_their_sender_to_be_known(2, records_wait_for_their_sender_to_be_known)]
#[case::settled_records_need_no_polling(2, settled_records_need_no_polling)]
#[case::a_lone_record_leaves_at_once(2, a_lone_record_leaves_at_once)]
#[case::bulk_lands_in_its_own_buffer(2, bulk_lands_in_its_own_buffer)]
#[case::an_offer_needs_no_ticket(2, an_offer_needs_no_ticket)]
#[case::a_stalled_peer_holds_up_nobody_else(3, a_stalled_peer_holds_up_nobody_else)]
#[case::a_stopped_peer_is_not_lost(2, a_stopped_peer_is_not_lost)]
#[case::a_killed_peer_is_lost(2, a_killed_peer_is_lost)]
#[case::a_peer_that_is_not_there_is_lost(2, a_peer_that_is_not_there_is_lost)]
#[case::a_damaged_address_is_refused(1, a_damaged_address_is_refused)]
#[case::a_stranger_is_not_heard(3, a_stranger_is_not_heard)]
#[case::closing_drains(2, closing_drains)]
#[case::closing_keeps_its_deadline(2, closing_keeps_its_deadline)]
fn conforms(
    #[case] ranks: usize,
    #[case] scenario: fn(Rank),
    #[values(OFI_NET, OFI_TCP, OFI_UDP, PSM2, PSM, UCX)] fabric: Fabric,
) {
    job::run(fabric, ranks, scenario);
}

/// The first offer is taken and the second refused, by a receiver that is late for both.
fn an_offer_needs_no_ticket(mut rank: Rank) {
    rank.greet_all();
    let (other, mut buffer) = (peer(1 - rank.index), pattern(rank.index, 300_000));
    // SAFETY: the buffer is kept, and not read, until its transfers have ended.
    let region = unsafe { Region::new(buffer.as_mut_ptr(), buffer.len()) };
    let (taken, refused) = (TransferId(7), TransferId(8));
    let name = rank.network.fabric();
    let makes_offers = name.starts_with("psm2") || name == "ucx" || name.ends_with("ofi_rxm");
    if rank.index == 0 {
        let keys = [taken, refused].map(|send| rank.network.offer(other, send, region));
        assert_eq!(keys.map(|key| key.is_some()), [makes_offers; 2]);
        if let Some(key) = keys[0] {
            assert!(!rank.network.has_unfinished());
            let note = [region.address(), key.get()].map(u64::to_le_bytes);
            rank.board.post("offer", note.as_flattened());
            rank.until_posted("answered");
            rank.network.end_offer(other, taken, true);
            rank.network.end_offer(other, refused, true);
            rank.until("the offers to end", |rank| rank.log.sent.len() == 2);
            assert!(rank.log.sent.values().all(|&moved| moved == Moved::Whole));
        }
    } else if makes_offers {
        let note = rank.until_posted("offer");
        rank.poll_for(Duration::from_millis(30));
        let [address, key] = [0, 1].map(|at| u64::from_le_bytes(note.as_chunks().0[at]));
        let (send, key) = (taken, OfferKey::new(key).unwrap());
        let offer = Offer { send, address, key };
        rank.network.refuse_offer(other, refused);
        rank.network
            .take_offer(other, TransferId(0), region, offer)
            .unwrap();
        rank.until("the payload", |rank| rank.log.received.contains_key(&0));
        assert!(buffer == pattern(0, buffer.len()));
        rank.board.post("answered", &[]);
    }
    rank.finish();
}

fn records_arrive_in_order(mut rank: Rank) {
    let other = rank.connect_pair();
    let limits = rank.network.limits();
    assert!(64 <= limits.short && limits.short <= limits.fragment);
    let mut sizes = vec![0, 1, limits.short, limits.fragment - 1, limits.fragment];
    let mut random = fastrand::Rng::with_seed(1);
    sizes.extend((0..2000).map(|_| random.usize(..=limits.fragment) >> random.u32(..16)));
    sizes.extend([8; 2000]);
    for &size in &sizes {
        rank.send(other, size);
    }
    rank.until("all records", |rank| rank.heard(other).len() >= sizes.len());
    assert_eq!(rank.heard(other), sizes);
    rank.settle();
    rank.meet("settled");
    rank.until("an idle poll", |rank| !rank.poll());
    rank.finish();
}

fn everyone_connects_at_once(mut rank: Rank) {
    let others = rank.connect_all();
    rank.meet("connected");
    for size in 0..20 {
        others.iter().for_each(|&other| rank.send(other, size));
    }
    for other in others {
        rank.until("all records", |rank| rank.heard(other).len() >= 20);
        assert_eq!(rank.heard(other), Vec::from_iter(0..20));
    }
    rank.finish();
}

fn records_wait_for_their_sender_to_be_known(mut rank: Rank) {
    if rank.index == 0 {
        rank.connect(&[1]);
        (1..4).for_each(|size| rank.send(1, size));
    } else {
        rank.poll_for(Duration::from_millis(200));
        rank.connect(&[0]);
        rank.until("the early records", |rank| rank.heard(0) == [1, 2, 3]);
    }
    rank.finish();
}

/// Sends until the library has no more room, which is when it is tempted to keep records back.
fn settled_records_need_no_polling(mut rank: Rank) {
    rank.greet_all();
    if rank.index == 0 {
        // Where a record settles only once it is acknowledged, no other will.
        rank.send(1, 1000);
        rank.settle();
        rank.board.post("first", &[]);
        rank.board.wait("asleep");
        let mut settled = 1;
        while settled < 20_000 && rank.try_send(1, 1000) && rank.settles_soon() {
            settled += 1;
        }
        let needs_acknowledgement = rank.network.fabric().ends_with("ofi_rxd");
        assert!(settled > 1 || needs_acknowledgement, "nothing settled");
        rank.board.post("settled", &usize::to_le_bytes(settled));
        rank.board.wait("arrived");
    } else {
        rank.until_posted("first");
        rank.board.post("asleep", &[]);
        let settled = usize::from_le_bytes(rank.board.wait("settled").try_into().unwrap());
        rank.until("settled records", |rank| rank.heard(0).len() >= settled);
        rank.board.post("arrived", &[]);
    }
    rank.finish();
}

fn a_lone_record_leaves_at_once(mut rank: Rank) {
    rank.greet_all();
    for count in 1..=12 {
        let arrived = format!("arrived-{count}");
        if rank.index == 0 {
            assert!(rank.try_send(1, 8));
            rank.board.wait(&arrived);
        } else {
            rank.until("a lone record", |rank| rank.heard(0).len() == count);
            rank.board.post(&arrived, &[]);
        }
    }
    rank.finish();
}

fn bulk_lands_in_its_own_buffer(mut rank: Rank) {
    const GUARD: u8 = 0xa5;
    let other = rank.connect_pair();
    let eager = rank.network.limits().eager;
    let sizes = [eager + 1, eager + 1, 1 << 20, (9 << 20) + 3];
    let mut buffers = sizes.map(|size| vec![GUARD; size + 2]);
    for (transfer, buffer) in buffers.iter_mut().enumerate() {
        let is_direct = rank.receive_bulk(other, transfer, &mut buffer[1..=sizes[transfer]]);
        assert_eq!(is_direct, rank.fabric.has_bulk);
    }
    if rank.fabric.has_bulk {
        let payloads = [0, 1, 2, 3].map(|transfer| pattern(transfer, sizes[transfer]));
        for (transfer, payload) in payloads.iter().enumerate().rev() {
            rank.send_bulk(other, transfer, payload);
        }
        rank.until("the transfers", |rank| {
            rank.log.sent.len() + rank.log.received.len() == 2 * sizes.len()
        });
        for (transfer, buffer) in buffers.iter().enumerate() {
            assert_eq!(rank.log.sent[&transfer], Moved::Whole);
            assert_eq!(rank.log.received[&transfer], Moved::Whole);
            assert!(*buffer == [&[GUARD], &payloads[transfer][..], &[GUARD]].concat());
        }
    }
    rank.finish();
}

fn a_stalled_peer_holds_up_nobody_else(mut rank: Rank) {
    rank.greet_all();
    let fragment = rank.network.limits().fragment;
    match rank.index {
        0 => {
            rank.board.wait("asleep");
            let taken = rank.fill(1);
            (0..200).for_each(|_| rank.send(2, fragment));
            rank.until_posted("served");
            rank.board.post("taken", &taken.to_le_bytes());
        }
        1 => {
            rank.board.post("asleep", &[]);
            let taken = usize::from_le_bytes(rank.board.wait("taken").try_into().unwrap());
            rank.until("the backlog", |rank| rank.heard(0).len() == taken);
        }
        _ => {
            rank.until("its records", |rank| rank.heard(0).len() == 200);
            rank.board.post("served", &[]);
        }
    }
    rank.finish();
}

/// The peer has never polled, so a library that needs both sides cannot even connect.
fn a_stopped_peer_is_not_lost(mut rank: Rank) {
    rank.connect_pair();
    if rank.index == 0 {
        let process = i32::from_le_bytes(rank.board.wait("process").try_into().unwrap());
        signal(process, libc::SIGSTOP);
        rank.send(1, 5);
        rank.poll_for(3 * CONNECT_TIMEOUT);
        signal(process, libc::SIGCONT);
        rank.board.post("woken", &[]);
    } else {
        let process = std::process::id().to_le_bytes();
        rank.board.post("process", &process);
        rank.board.wait("woken");
        rank.until("the record", |rank| rank.heard(0) == [5]);
    }
    rank.finish();
}

fn a_killed_peer_is_lost(mut rank: Rank) {
    if !rank.fabric.detects_death {
        return job::skip("this network cannot tell a dead peer from a slow one");
    }
    rank.greet_all();
    let mut buffer = vec![0; 1 << 20];
    let is_direct = rank.receive_bulk(1 - rank.index, 0, &mut buffer);
    if rank.index == 1 {
        rank.send(0, 7);
        rank.settle();
        rank.board.post("deaf", &[]);
        rank.board.wait("sending");
        rank.board.post("killed", &[]);
        signal(std::process::id() as i32, libc::SIGKILL);
    }
    rank.until_posted("deaf");
    let payload = vec![0; buffer.len()];
    if is_direct {
        rank.send_bulk(1, 0, &payload);
    }
    rank.board.post("sending", &[]);
    rank.until("the loss", |rank| {
        rank.network.watch(peer(1));
        !rank.log.lost.is_empty()
    });
    assert!(matches!(rank.log.lost[&1], Loss::Failed(_)));
    assert_eq!(rank.heard(1), [7]);
    if is_direct {
        rank.until("the transfers' end", |rank| {
            rank.log.sent.len() + rank.log.received.len() == 2
        });
        assert_eq!(rank.log.received[&0], Moved::Failed);
    }
    assert!(rank.close(Duration::from_secs(5)));
}

fn a_peer_that_is_not_there_is_lost(mut rank: Rank) {
    if rank.index == 1 {
        assert!(rank.close(Duration::ZERO));
        return job::Board::of_this_job().post("gone", &[]);
    }
    rank.board.wait("gone");
    match rank.try_connect(&[1]) {
        Err((culprit, _)) => assert_eq!(culprit, peer(1)),
        Ok(()) => {
            rank.try_send(1, 8);
            rank.until("the loss", |rank| !rank.log.lost.is_empty());
            assert!(matches!(&rank.log.lost[&1], Loss::Failed(why) if !why.is_empty()));
        }
    }
    assert!(rank.close(Duration::from_secs(5)));
}

fn a_damaged_address_is_refused(mut rank: Rank) {
    let whole = rank.network.address();
    for (index, len) in [0, 1, whole.len() / 2, whole.len() - 1].iter().enumerate() {
        let contact = Contact {
            peer: peer(index),
            worker: WorkerId::random(),
            address: &whole[..*len],
        };
        let (culprit, fault) = rank.network.connect(&[contact]).unwrap_err();
        assert_eq!(culprit, contact.peer);
        assert!(!fault.cause.is_empty() && !fault.remedy.is_empty());
    }
    rank.finish();
}

/// Rank 2 has learnt rank 0's address, but rank 0 is never told of rank 2.
fn a_stranger_is_not_heard(mut rank: Rank) {
    let mut buffer = vec![0; 1 << 20];
    let payload = pattern(0, buffer.len());
    if rank.index == 2 {
        rank.connect(&[0]);
        (0..10).for_each(|_| rank.send(0, 33));
        rank.settle();
        rank.board.post("intruded", &[]);
    } else if rank.index == 1 {
        rank.connect(&[0]);
        rank.until_posted("unmoved");
        rank.send(0, 44);
        if rank.fabric.has_bulk {
            rank.send_bulk(0, 0, &payload);
            rank.until("the transfer", |rank| !rank.log.sent.is_empty());
        }
    } else {
        rank.connect(&[1]);
        let is_direct = rank.receive_bulk(1, 0, &mut buffer);
        rank.until_posted("intruded");
        rank.poll_for(Duration::from_millis(50));
        assert!(rank.heard(1).is_empty() && rank.heard(2).is_empty());
        assert!(rank.log.received.is_empty());
        rank.board.post("unmoved", &[]);
        rank.until("the record", |rank| rank.heard(1) == [44]);
        if is_direct {
            rank.until("the transfer", |rank| !rank.log.received.is_empty());
            assert!(buffer == payload);
        }
    }
    rank.finish();
}

fn closing_drains(mut rank: Rank) {
    rank.greet_all();
    if rank.index == 0 {
        rank.board.wait("asleep");
        let taken = rank.fill(1);
        rank.board.post("taken", &taken.to_le_bytes());
    } else {
        rank.board.post("asleep", &[]);
        let taken = usize::from_le_bytes(rank.board.wait("taken").try_into().unwrap());
        sleep(Duration::from_millis(100));
        rank.until("the backlog", |rank| rank.heard(0).len() == taken);
    }
    assert!(rank.close(Duration::from_secs(20)));
}

fn closing_keeps_its_deadline(mut rank: Rank) {
    rank.greet_all();
    let board = job::Board::of_this_job();
    if rank.index == 0 {
        board.wait("asleep");
        rank.fill(1);
        let start = Instant::now();
        assert!(!rank.close(Duration::from_millis(200)));
        assert!(start.elapsed() >= Duration::from_millis(200));
        board.post("closed", &[]);
    } else {
        board.post("asleep", &[]);
        board.wait("closed");
    }
}

fn signal(process: i32, signal: i32) {
    // SAFETY: the call takes no pointers, and the process is a rank of this job.
    assert_eq!(unsafe { libc::kill(process, signal) }, 0);
}
