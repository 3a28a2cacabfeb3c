//! Programs that do anything at all, in any order.

use fastrand::Rng;
use tagmq::internals::engine::{Mode, Outcome};
use tagmq::internals::matching::{Key, Pattern};

use crate::fabric::peer_id;
use crate::for_each_seed;
use crate::ledger::{Fate, Life};
use crate::world::World;

pub const LONGEST: usize = 2500;

#[test]
fn every_message_arrives_whole_and_in_order_or_is_cancelled() {
    for_each_seed(400, |rng| {
        let mut world = any_world(rng);
        act(&mut world, 500);
        world.drain(LONGEST);
        world.assert_all_ended();
        for message in &world.ledger.borrow().messages {
            let is_received = message.fate == Fate::Matched;
            assert_eq!(is_received, message.outcome == Some(Outcome::Done));
        }
    });
}

#[test]
fn a_death_ends_the_requests_that_depend_on_it_and_no_others() {
    for_each_seed(400, |rng| {
        let mut world = any_world(rng);
        act(&mut world, 200);
        world.fabric.depart(0, Life::Dead);
        act(&mut world, 100);
        world.drain(LONGEST);
        world.assert_all_ended();
        for (rank, engine) in world.engines.iter_mut().enumerate().skip(1) {
            assert!(engine.has_failed(peer_id(rank, 0)));
            assert_eq!(engine.take_losses().len(), 1);
        }
    });
}

#[test]
fn closing_at_any_moment_delivers_what_is_owed_and_needs_no_force() {
    for_each_seed(1000, |rng| {
        let mut world = any_world(rng);
        let ranks = world.engines.len();
        act(&mut world, 120);
        for rank in 0..ranks {
            match world.rng.u8(..16) {
                0 => world.fabric.depart(rank, Life::Dead),
                _ => world.begin_close(rank),
            }
            let steps = world.rng.usize(..3) * 20;
            act(&mut world, steps);
        }
        world.settle();
        assert!((0..ranks).all(|rank| !world.is_running(rank)));
        world.assert_all_ended();
    });
}

fn any_world(mut rng: Rng) -> World {
    let limit = [0, 300, 2000, 20_000, 1 << 20][rng.usize(..5)];
    let ranks = rng.usize(2..=4);
    World::new(rng, ranks, limit)
}

fn act(world: &mut World, steps: usize) {
    let ranks = world.engines.len();
    // Some programs send more than they receive, and some poll seldom.
    let (sends, polls) = (world.rng.u32(15..35), world.rng.u32(10..150));
    for _ in 0..steps {
        let (rank, mut rng) = (world.rng.usize(..ranks), world.rng.fork());
        let key = Key::new(rng.u32(..2), rank as u32, rng.u64(..3));
        let pattern = any_pattern(&mut rng, ranks);
        let capacity = if rng.u8(..4) == 0 {
            any_len(&mut rng)
        } else {
            LONGEST
        };
        if world.life(rank) != Life::Open {
            world.poll(rank);
            continue;
        }
        match rng.u32(..70 + polls) {
            draw if draw < sends => {
                let mode = [Mode::Synchronous, Mode::Standard][rng.usize(..4).min(1)];
                world.send(rng.usize(..ranks), key, any_len(&mut rng), mode);
            }
            ..50 => _ = world.receive(rank, pattern, capacity),
            50..53 => world.probe(rank, pattern),
            53..56 => world.claim(rank, pattern),
            56..59 => _ = world.receive_claimed(rank, capacity),
            59..66 => {
                let id = recent(&mut rng, world.ledger.borrow().messages.len());
                if let Some(id) = id.filter(|&id| world.life(world.message(id).from) == Life::Open)
                {
                    world.cancel_send(id);
                }
            }
            66..69 => {
                let id = recent(&mut rng, world.ledger.borrow().receives.len());
                if let Some(id) =
                    id.filter(|&id| world.is_running(world.ledger.borrow().receives[id].rank))
                {
                    world.cancel_receive(id);
                }
            }
            69 => world.rekey(rank, key.context()),
            _ => world.poll(rank),
        }
        if rng.bool() {
            world.flush(rank);
        }
    }
}

fn recent(rng: &mut Rng, count: usize) -> Option<usize> {
    let depth = [2, 30][rng.usize(..2)];
    count.checked_sub(rng.usize(1..=depth))
}

pub fn any_len(rng: &mut Rng) -> usize {
    let longest = [1, 30, 210, 600, LONGEST][rng.usize(..5)];
    rng.usize(..=longest)
}

fn any_pattern(rng: &mut Rng, ranks: usize) -> Pattern {
    let mut mask = || if rng.bool() { u32::MAX } else { 0 };
    Pattern {
        mask: Key::new(u32::MAX, mask(), mask().into()),
        key: Key::new(rng.u32(..2), rng.u32(..ranks as u32), rng.u64(..3)),
    }
}
