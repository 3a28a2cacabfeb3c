//! What the suite for all networks cannot reach: raw traffic, and providers' rarer demands.

use std::time::{Duration, Instant};

use rstest::rstest;

use super::endpoint::{Verb, Wishes};
use super::library::Offer;
use super::*;
use crate::engine::{Flow, Header, Listener, Loss, Moved, PeerId, TransferId};
use crate::settings::Settings;
use crate::sys::region::Region;
use crate::transport::WorkerId;
use crate::transport::network::Frame;
use crate::transport::network::{Contact, Wakeup};

const PEER: PeerId = PeerId(1);
const TRANSFER: TransferId = TransferId(7);
const SENDER: WorkerId = WorkerId(1);
const RECEIVER: WorkerId = WorkerId(2);

#[rstest]
fn buffers_are_registered_for_a_provider_that_insists(#[values("net", "tcp")] provider: &str) {
    let open = || open_registering(provider);
    let mut pair = Pair::new([open(), open()], |_, _| ());
    // More than the buffers that are registered at the start.
    for count in 1..=40 {
        pair.send(b"registered");
        pair.until(|pair| count > 1 || pair.heard.records.len() == 1);
    }
    pair.until(|pair| pair.heard.records == [b"registered"; 40]);
    assert_eq!(pair.transfer(300_000, 300_000), Moved::Whole);
}

/// Over sockets tagmq does not inject, but the calls are those that it makes on an adapter.
#[rstest]
fn injected_records_arrive_in_order_with_the_others(#[values("net", "tcp")] provider: &str) {
    let ends = [open_registering(provider), open_registering(provider)];
    let limit = ends[0].offer().inject_size();
    let mut pair = Pair::new(ends, |_, profile| {
        (profile.inject_size, profile.is_posting_enough) = (limit, true);
    });
    let (mut expected, mut injected) = (Vec::new(), Vec::new());
    for len in [1, 0, 8, 216, 217, 5000, 16_344, 8].repeat(80) {
        let mut bytes = vec![expected.len() as u8; len];
        match pair.ends[0]
            .inject(PEER, Header::default(), &bytes)
            .is_sent()
        {
            true => injected.push(len),
            false => pair.send(&bytes),
        }
        expected.push(bytes.clone());
        // The buffer is the program's again.
        bytes.fill(0xee);
        pair.until(|pair| {
            pair.heard.records.len() == expected.len() && !pair.ends[0].has_unfinished()
        });
    }
    assert!(pair.heard.records == expected);
    assert_eq!(injected, Vec::from_iter(expected[1..].iter().map(Vec::len)));
}

#[test]
fn an_inject_that_may_be_sent_again_asks_for_polling_for_a_while() {
    let ends = [open("net"), open("net")];
    let limit = ends[0].offer().inject_size();
    let mut pair = Pair::new(ends, |_, profile| profile.inject_size = limit);
    pair.send(b"connect");
    pair.until(|pair| pair.heard.records.len() == 1 && !pair.ends[0].has_unfinished());
    let injection = pair.ends[0].inject(PEER, Header::default(), b"unannounced");
    assert!(!injection.is_sent());
    let start = std::time::Instant::now();
    pair.send(b"announced");
    pair.until(|pair| !pair.ends[0].has_unfinished());
    assert!(start.elapsed() >= Duration::from_millis(8));
}

#[rstest]
fn a_transfer_is_cut_to_the_smaller_limit_of_the_two(#[values("net", "tcp")] provider: &str) {
    let limit = |worker, profile: &mut Profile| profile.chunk_size = 100_000 * (3 - worker);
    let mut pair = Pair::new([open(provider), open(provider)], limit);
    assert_eq!(pair.transfer(1_000_001, 1_000_001), Moved::Whole);
}

#[rstest]
fn chunks_beyond_the_receives_allowed_are_copied(#[values("net", "tcp")] provider: &str) {
    let limit = |_, profile: &mut Profile| {
        (profile.chunk_size, profile.most_chunk_receives) = (100_000, 3);
    };
    let mut pair = Pair::new([open(provider), open(provider)], limit);
    assert_eq!(pair.transfer(1_000_001, 1_000_001), Moved::Whole);
}

#[rstest]
fn a_transfer_of_the_wrong_length_fails_after_its_loss_is_told(
    #[values("net", "tcp")] provider: &str,
    #[values(999, 1001)] sent: usize,
) {
    let mut pair = Pair::new([open(provider), open(provider)], |_, _| ());
    assert_eq!(pair.transfer(sent, 1000), Moved::Failed);
    assert!(!pair.heard.losses.is_empty());
}

#[rstest]
fn a_packet_wakes_a_receiver_that_sleeps(#[values("net", "tcp")] provider: &str) {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    let mut pair = Pair::new([open(provider), open(provider)], |_, _| ());
    let is_readable = |descriptor, seconds| {
        // SAFETY: the descriptor is open for as long as the pair is.
        let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(descriptor) };
        let patience = Timespec::try_from(Duration::from_secs(seconds)).unwrap();
        poll(
            &mut [PollFd::new(&descriptor, PollFlags::IN)],
            Some(&patience),
        ) == Ok(1)
    };
    for count in 1..4 {
        pair.send(b"wake");
        pair.until(|pair| pair.heard.records.len() == 2 * count - 1);
        let mut armed = None;
        pair.until(|pair| {
            armed = match pair.ends[1].arm() {
                Wakeup::Descriptor(it) if !is_readable(it, 0) => Some(it),
                _ => None,
            };
            armed.is_some()
        });
        pair.send(b"up");
        assert!(is_readable(armed.unwrap(), 20));
    }
}

#[rstest]
fn raw_traffic_from_a_stranger_does_no_harm(#[values("net", "tcp", "udp")] provider: &str) {
    let (receiver, mut stranger) = (open(provider), open(provider));
    let to = stranger.insert(&[receiver.name()]).unwrap()[0];
    let mut pair = Pair::new([open(provider), receiver], |_, _| ());
    let mut buffer = vec![0; 100];
    pair.ends[1].receive_bulk(PEER, TRANSFER, region(&mut buffer));

    let frame = Frame {
        sender: SENDER,
        sequence: 0,
        header: Header::default(),
    };
    let mut messages = vec![(Verb::SendTagged(to, 0), vec![0xff; 100])];
    // More than there are receives, so that each must be posted again.
    messages.extend((1..60).map(|len| (Verb::Send(to), vec![0xff; len])));
    messages.push((Verb::Send(to), frame.encode(u32::MAX as usize).into()));
    messages.push((Verb::Send(to), vec![0xff; 70_000]));
    for (verb, bytes) in &mut messages {
        let slot = stranger.add_slot();
        pair.until(|_| {
            stranger.poll(&mut Vec::new());
            // SAFETY: the slot is new, and the messages outlive the stranger.
            unsafe { stranger.post(slot, *verb, region(bytes)) != Err(libc::EAGAIN) }
        });
    }
    for count in 1..=100 {
        pair.send(b"genuine");
        pair.until(|pair| {
            stranger.poll(&mut Vec::new());
            pair.heard.records.len() >= count
        });
    }
    assert_eq!(pair.heard.records, [b"genuine"; 100]);
    assert_eq!((pair.heard.received, &*pair.heard.losses), (None, &[][..]));
    drop((stranger, pair));
    assert_eq!(buffer, [0; 100]);
}

/// A sender and a receiver.
struct Pair {
    ends: [Box<dyn Network>; 2],
    heard: Heard,
}

#[derive(Default)]
struct Heard {
    records: Vec<Vec<u8>>,
    sent: Option<Moved>,
    received: Option<Moved>,
    losses: Vec<Loss>,
}

impl Pair {
    /// `adjust` is given each end's worker number and profile.
    fn new([sender, receiver]: [Endpoint; 2], adjust: impl Fn(usize, &mut Profile)) -> Self {
        let settings = &Settings::default();
        let mut ends = [(sender, SENDER), (receiver, RECEIVER)].map(|(endpoint, worker)| {
            let opening = Opening {
                settings,
                worker,
                job_key: [0; 16],
                ranks: 2,
                local_rank: 0,
                local_ranks: 1,
                is_oversubscribed: false,
            };
            let mut profile = Profile::of(&endpoint);
            adjust(worker.0 as usize, &mut profile);
            over(Ofi::new(endpoint, profile, worker).unwrap(), &opening)
        });
        for (end, worker) in [(0, RECEIVER), (1, SENDER)] {
            let contact = Contact {
                peer: PEER,
                worker,
                address: &ends[1 - end].address(),
            };
            ends[end].connect(&[contact]).unwrap();
        }
        Self {
            ends,
            heard: Heard::default(),
        }
    }

    fn send(&mut self, payload: &[u8]) {
        let room = self.ends[0].reserve(PEER, payload.len()).unwrap();
        room.copy_from_slice(payload);
        self.ends[0].commit(PEER, Header::default(), payload.len());
    }

    /// How the receive ended. Checks the bytes, and that none land beyond `room`.
    fn transfer(&mut self, len: usize, room: usize) -> Moved {
        let mut from = Vec::from_iter((0..len).map(|at| (at % 251) as u8 + 1));
        let mut into = vec![0; room + 1];
        let ticket = self.ends[1].receive_bulk(PEER, TRANSFER, region(&mut into[..room]));
        self.ends[0].send_bulk(PEER, TRANSFER, region(&mut from), ticket.unwrap());
        self.until(|pair| pair.heard.sent.is_some() && pair.heard.received.is_some());
        assert_eq!(into.pop(), Some(0));
        assert!(self.heard.received != Some(Moved::Whole) || into == from);
        self.heard.received.unwrap()
    }

    #[track_caller]
    fn until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(20);
        while !is_done(self) {
            assert!(
                Instant::now() < deadline,
                "in vain: {:?}",
                self.heard.losses
            );
            for end in &mut self.ends {
                end.poll(&mut self.heard);
            }
            std::thread::yield_now();
        }
    }
}

impl Listener for Heard {
    fn record(&mut self, _: PeerId, _: Header, payload: &[u8]) -> Flow {
        self.records.push(payload.into());
        Flow::Continue
    }
    fn settled(&mut self, _: PeerId, _: usize) {}
    fn bulk_sent(&mut self, _: TransferId, moved: Moved) {
        self.sent = Some(moved);
    }
    fn bulk_received(&mut self, _: TransferId, moved: Moved) {
        self.received = Some(moved);
    }
    fn lost(&mut self, _: PeerId, loss: Loss) {
        self.losses.push(loss);
    }
}

fn open(provider: &str) -> Endpoint {
    let offer = loopback(provider, false);
    let wishes = profile::wishes(&offer, 2);
    Endpoint::open(offer, wishes).unwrap()
}

fn open_registering(provider: &str) -> Endpoint {
    let offer = loopback(provider, true);
    let wishes = Wishes {
        mr_mode: sys::FI_MR_LOCAL,
        ..profile::wishes(&offer, 2)
    };
    Endpoint::open(offer, wishes).unwrap()
}

fn loopback(provider: &str, will_register: bool) -> Offer {
    let mut offers = Library::load(2).unwrap().offers(provider, will_register);
    if offers.is_empty() && provider == "net" {
        // Its name from libfabric 1.18 on.
        return loopback("tcp", will_register);
    }
    offers.retain(|offer| offer.device() == "lo");
    offers.into_iter().min_by_key(choice::drawbacks).unwrap()
}

fn region(bytes: &mut [u8]) -> Region {
    // SAFETY: each test keeps its buffers until the operations end or the endpoint is dropped.
    unsafe { Region::new(bytes.as_mut_ptr(), bytes.len()) }
}
