//! What the suite for all networks cannot reach: raw traffic, and providers' rarer demands.

use std::time::{Duration, Instant};

use rstest::rstest;

use super::endpoint::{Refusal, Verb};
use super::library::Offer;
use super::*;
use crate::engine::{Flow, Header, Listener, Loss, Moved, TransferId};
use crate::region::Region;
use crate::settings::Settings;
use crate::transport::WorkerId;
use crate::transport::network::{Contact, Frame};

const PEER: PeerId = PeerId(1);
const TRANSFER: TransferId = TransferId(7);
const SENDER: WorkerId = WorkerId(1);
const RECEIVER: WorkerId = WorkerId(2);

#[rstest]
fn buffers_are_registered_for_a_provider_that_insists(#[values("net", "tcp")] provider: &str) {
    let open = || Endpoint::assemble(sys::FI_MR_LOCAL, loopback(provider, true)).unwrap();
    let mut pair = Pair::new([open(), open()], None);
    pair.send(b"registered");
    pair.until(|pair| pair.heard.records == [b"registered"]);
    assert_eq!(pair.transfer(300_000, 300_000), Moved::Whole);
}

#[rstest]
fn a_transfer_is_cut_to_the_smaller_limit_of_the_two(#[values("net", "tcp")] provider: &str) {
    let mut pair = Pair::new([open(provider), open(provider)], Some(100_000));
    assert_eq!(pair.transfer(1_000_001, 1_000_001), Moved::Whole);
}

#[rstest]
fn a_transfer_of_the_wrong_length_fails(
    #[values("net", "tcp")] provider: &str,
    #[values(999, 1001)] sent: usize,
) {
    let mut pair = Pair::new([open(provider), open(provider)], None);
    assert_eq!(pair.transfer(sent, 1000), Moved::Failed);
}

#[rstest]
fn raw_traffic_from_a_stranger_does_no_harm(#[values("net", "tcp", "udp")] provider: &str) {
    let (receiver, mut stranger) = (open(provider), open(provider));
    let to = stranger.insert(receiver.name()).unwrap();
    let mut pair = Pair::new([open(provider), receiver], None);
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
        pair.until(|_| {
            stranger.poll(&mut Vec::new());
            // SAFETY: the messages outlive the stranger.
            let posted = unsafe { stranger.post(*verb, region(bytes), Task::Arrival(0)) };
            posted != Err(Refusal::Later)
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
    assert_eq!(pair.heard.received, None);
    drop((stranger, pair));
    assert_eq!(buffer, [0; 100]);
}

/// A sender and a receiver.
struct Pair {
    ends: [Ofi; 2],
    heard: Heard,
}

#[derive(Default)]
struct Heard {
    records: Vec<Vec<u8>>,
    sent: Option<Moved>,
    received: Option<Moved>,
}

impl Pair {
    /// With `chunk_size`, each end is told that the other can carry no more in one message.
    fn new([sender, receiver]: [Endpoint<Task>; 2], chunk_size: Option<u32>) -> Self {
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
            Ofi::new(endpoint, &opening)
        });
        for (end, worker) in [(0, RECEIVER), (1, SENDER)] {
            let address = &mut ends[1 - end].address();
            if let Some(size) = chunk_size {
                address[..4].copy_from_slice(&size.to_le_bytes());
            }
            ends[end]
                .connect(&[Contact {
                    peer: PEER,
                    worker,
                    address,
                }])
                .unwrap();
        }
        Self {
            ends,
            heard: Heard::default(),
        }
    }

    fn send(&mut self, payload: &[u8]) {
        self.ends[0]
            .reserve(PEER, payload.len())
            .unwrap()
            .copy_from_slice(payload);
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
    fn until(&mut self, mut is_done: impl FnMut(&Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(20);
        while !is_done(self) {
            assert!(Instant::now() < deadline, "waited in vain");
            for end in &mut self.ends {
                end.poll(&mut self.heard);
            }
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
        panic!("{loss:?}");
    }
}

fn open(provider: &str) -> Endpoint<Task> {
    Endpoint::open(loopback(provider, false)).unwrap()
}

fn loopback(provider: &str, will_register: bool) -> Offer {
    let mut offers = Library::load().unwrap().offers(provider, will_register);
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
