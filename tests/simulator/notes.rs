//! Notes, and the counts by which a deadlock is proved.

use tagmq::internals::engine::{LinkCounts, Mode};
use tagmq::internals::matching::Key;

use crate::fabric::{Port, peer_id};
use crate::for_each_seed;
use crate::world::{EVERYTHING, World};

#[test]
fn notes_need_no_credit_and_a_withdrawn_one_spoils_no_other() {
    for_each_seed(100, |mut rng| {
        let mut world = World::new(rng.fork(), 2, 0);
        let (to, mut due) = (peer_id(0, 1), Vec::new());
        for _ in 0..10 {
            world.send(1, Key::new(0, 0, 0), rng.usize(..400), Mode::Standard);
            let note = Vec::from_iter((0..rng.usize(..1000)).map(|_| rng.u8(..)));
            world.engines[0].send_note(to, note.clone());
            while !world.engines[0].note_backlog().is_empty() && rng.u8(..20) > 0 {
                world.engines[0].flush_notes(&mut Port(&mut world.fabric, 0));
                (0..2).for_each(|rank| world.poll(rank));
            }
            due.extend(world.engines[0].note_backlog().is_empty().then_some(note));
            world.engines[0].withdraw_notes();
        }
        world.drain(400);
        world.assert_all_ended();
        assert_eq!(world.ledger.borrow().notes, due);
    });
}

#[test]
fn no_request_finishes_once_the_counts_say_that_nothing_is_under_way() {
    for_each_seed(1000, |mut rng| {
        let mut world = World::new(rng.fork(), 2, [0, 1000, 1 << 20][rng.usize(..3)]);
        for _ in 0..rng.usize(1..8) {
            let (from, len) = (rng.usize(..2), rng.usize(..3000) >> rng.u8(..6));
            let mode = [Mode::Standard, Mode::Synchronous][rng.usize(..2)];
            match rng.bool() {
                true => _ = world.send(1 - from, Key::new(0, from as u32, 0), len, mode),
                false => _ = world.receive(from, EVERYTHING, 3000),
            }
        }
        let is_at_rest = |world: &World| {
            let counts = |rank: usize| {
                let mut links = world.engines[rank].link_counts();
                let link = links.find(|(peer, _)| *peer == peer_id(rank, 1 - rank));
                link.map_or(LinkCounts::default(), |(_, counts)| counts)
            };
            let (one, other) = (counts(0), counts(1));
            !world.engines.iter().any(|engine| engine.is_moving())
                && (one.sent, one.received, one.offered, one.held)
                    == (other.received, other.sent, other.held, other.offered)
        };
        for _ in 0..2000 {
            if !is_at_rest(&world) {
                world.poll(rng.usize(..2));
            }
        }
        let finished = |world: &World| {
            let ledger = world.ledger.borrow();
            ledger.spent_sends.len() + ledger.spent_rooms.len()
        };
        let (was_at_rest, before) = (is_at_rest(&world), finished(&world));
        world.settle();
        assert!(is_at_rest(&world));
        assert!(!was_at_rest || finished(&world) == before);
    });
}
