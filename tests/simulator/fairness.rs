//! Many peers, of which some are quiet or stopped.

use tagmq::internals::engine::{Mode, Outcome};
use tagmq::internals::matching::{Key, Pattern};

use crate::buffering::assert_buffers;
use crate::chaos::{LONGEST, any_len};
use crate::fabric::peer_id;
use crate::for_each_seed;
use crate::world::{EVERYTHING, World};

/// Has every other rank stream to rank 0, which widens its window of credit.
fn widen_windows(world: &mut World) {
    for from in 1..world.engines.len() as u32 {
        for _ in 0..30 {
            world.receive(0, EVERYTHING, 64);
            world.send(0, Key::new(0, from, 0), 64, Mode::Standard);
        }
    }
    world.drain(64);
}

#[test]
fn quiet_peers_give_back_their_credit_so_that_one_can_use_the_whole_limit() {
    for_each_seed(24, |mut rng| {
        let (ranks, limit) = (rng.usize(3..10), rng.usize(5000..20_000));
        let mut world = World::new(rng.fork(), ranks, limit);
        widen_windows(&mut world);
        // Rank 0's sends to itself draw on the same limit.
        assert_buffers(&mut world, rng.u32(..2), limit);
    });
}

#[test]
fn stopped_peers_cannot_keep_all_the_credit_from_a_running_one() {
    for_each_seed(6, |rng| {
        let mut world = World::new(rng, 24, 20_000);
        widen_windows(&mut world);
        world.is_stopped[2..].fill(true);
        assert_buffers(&mut world, 1, 20_000 / 8);
    });
}

#[test]
fn ranks_that_stop_at_random_delay_only_their_own_messages() {
    const RANKS: usize = 20;
    for_each_seed(10, |mut rng| {
        let limit = [0, 5000, 100_000][rng.usize(..3)];
        let mut world = World::new(rng.fork(), RANKS, limit);
        for round in 0..8 {
            for _ in 0..150 {
                let (from, to) = (rng.usize(..RANKS), rng.usize(..4));
                if !world.is_stopped[from] {
                    world.send(
                        to,
                        Key::new(0, from as u32, 0),
                        any_len(&mut rng),
                        Mode::Standard,
                    );
                }
                if !world.is_stopped[to] && rng.bool() {
                    let (key, mask) = (Key::default(), Key::new(u32::MAX, 0, 0));
                    world.receive(to, Pattern { key, mask }, LONGEST);
                }
                world.poll(rng.usize(..RANKS));
            }
            world.is_stopped.fill_with(|| rng.u8(..4) > 0);
            let (from, to) = (rng.usize(..RANKS), rng.usize(..4));
            (world.is_stopped[from], world.is_stopped[to]) = (false, false);
            let (key, mask) = (Key::new(1, from as u32, round), Key::EXACT);
            let id = world.send(to, key, any_len(&mut rng), Mode::Synchronous);
            world.receive(to, Pattern { key, mask }, LONGEST);
            assert!(world.wait_for_send(id));
        }
        world.is_stopped.fill(false);
        world.drain(LONGEST);
        world.assert_all_ended();
    });
}

/// A world whose transports take one record for each peer, and never refuse it by chance.
fn narrow_world(ranks: usize) -> World {
    let mut world = World::new(fastrand::Rng::with_seed(0), ranks, 1 << 20);
    let weather = &mut world.fabric.weather;
    (weather.capacity, weather.full_odds, weather.held_odds) = (1, 0, 0);
    world
}

#[test]
fn a_send_does_no_work_for_the_peers_that_are_backed_up() {
    let (mut world, key) = (narrow_world(40), Key::default());
    for to in (2..40).flat_map(|to| [to; 3]) {
        world.send(to, key, 8, Mode::Standard);
    }
    assert_eq!(world.engines[0].backlog().count(), 38);
    let offers = world.fabric.offers;
    world.send(1, key, 8, Mode::Standard);
    world.flush(0);
    assert_eq!(world.fabric.offers, offers + 1);
    let (engine, [free, full]) = (&world.engines[0], [1, 2].map(|rank| peer_id(0, rank)));
    assert!(engine.depends_on(full) && engine.has_backlog(full));
    assert!(!engine.depends_on(free) && !engine.has_backlog(free));
    world.drain(8);
    assert!(!world.engines[0].depends_on(full) && !world.engines[0].has_backlog(full));
}

#[test]
fn a_receive_does_not_wait_for_room_for_its_acknowledgement() {
    let mut world = narrow_world(2);
    let sent = world.send(0, Key::new(0, 1, 0), 8, Mode::Synchronous);
    world.settle();
    world.send(1, Key::default(), 8, Mode::Standard);
    let receive = world.receive(0, EVERYTHING, 8);
    world.flush(0);
    assert_eq!(
        world.ledger.borrow().receives[receive].outcome,
        Some(Outcome::Done)
    );
    assert!(!world.engines[0].is_quiet());
    assert!(world.wait_for_send(sent));
}

#[test]
fn a_long_send_to_self_is_copied_over_several_polls() {
    let mut world = narrow_world(1);
    world.receive(0, EVERYTHING, 9 << 20);
    let id = world.send(0, Key::default(), 9 << 20, Mode::Standard);
    world.poll(0);
    assert_eq!(world.message(id).outcome, None);
    assert!(world.wait_for_send(id));
}
