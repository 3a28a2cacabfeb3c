//! A rank that closes while its peer is busy elsewhere.

use tagmq::internals::engine::{Loss, Mode, Outcome};
use tagmq::internals::matching::Key;

use crate::fabric::peer_id;
use crate::for_each_seed;
use crate::ledger::Life;
use crate::world::{EVERYTHING, World};

/// A network may discard whatever is unread when its sender leaves.
#[test]
fn a_rank_leaves_only_once_a_running_peer_has_read_all_that_it_sent() {
    for_each_seed(300, |mut rng| {
        let mut world = World::new(rng.fork(), 2, [0, 1 << 20][rng.usize(..2)]);
        let messages = rng.usize(1..6);
        for _ in 0..messages {
            world.send(1, Key::new(0, 0, 0), rng.usize(..3000), Mode::Standard);
        }
        world.begin_close(0);
        let mut posted = 0;
        while world.life(0) == Life::Closing {
            match rng.u8(..20) {
                0 if posted < messages => {
                    world.receive(1, EVERYTHING, 3000);
                    posted += 1;
                }
                1..4 => world.poll(1),
                _ => world.poll(0),
            }
        }
        assert_eq!(world.fabric.unread_payload(0, 1), 0);
        world.drain(3000);
        for message in &world.ledger.borrow().messages {
            assert_eq!(message.outcome, Some(Outcome::Done));
        }
    });
}

#[test]
fn a_peer_is_reported_once_and_as_soon_as_its_close_arrives() {
    for_each_seed(50, |rng| {
        let mut world = World::new(rng, 2, 1 << 20);
        // Unmatched, this keeps rank 0 from leaving.
        world.send(1, Key::new(0, 0, 0), 0, Mode::Synchronous);
        world.begin_close(0);
        world.settle();
        assert_eq!(world.life(0), Life::Closing);
        let losses = world.engines[1].take_losses();
        assert_eq!(losses, [(peer_id(1, 0), Loss::Closed)]);
        world.drain(0);
        assert_eq!(world.life(0), Life::Closed);
        assert!(!world.engines[1].has_losses());
    });
}

#[test]
fn much_data_counts_as_delivered_only_once_its_peer_has_read_it() {
    for_each_seed(50, |mut rng| {
        let (mut world, peer) = (World::new(rng.fork(), 2, 1 << 20), peer_id(0, 1));
        for _ in 0..3 {
            for _ in 0..10 {
                world.receive(1, EVERYTHING, 3000);
                world.send(1, Key::new(0, 0, 0), rng.usize(1000..3000), Mode::Standard);
            }
            for _ in 0..1000 {
                match rng.u8(..10) {
                    0 => world.tick(0),
                    1..3 => world.poll(1),
                    _ => world.poll(0),
                }
                let engine = &world.engines[0];
                if engine.is_delivered(peer) && !engine.has_unfinished() {
                    assert!(world.fabric.unread_payload(0, 1) <= 8 << 10);
                }
            }
            for _ in 0..3 {
                world.settle();
                world.tick(0);
            }
            world.settle();
            assert!(world.engines[0].is_delivered(peer));
        }
    });
}
