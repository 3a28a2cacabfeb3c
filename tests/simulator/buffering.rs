//! Programs that send more than is being received.

use tagmq::internals::engine::{Mode, Outcome};
use tagmq::internals::matching::{Key, Pattern};

use crate::for_each_seed;
use crate::world::World;

/// What a held message is charged beside its payload.
const ENTRY: usize = 128;

#[test]
fn a_wanted_message_arrives_from_behind_a_flood() {
    for_each_seed(60, |mut rng| {
        let limit = [0, 1000, 10_000][rng.usize(..3)];
        let mut world = World::new(rng.fork(), 3, limit);
        for _ in 0..300 {
            let from = rng.u32(..3);
            world.send(0, Key::new(0, from, 0), rng.usize(..400), Mode::Standard);
            world.poll(rng.usize(..3));
        }
        let key = Key::new(0, 1, 1);
        let wanted = world.send(0, key, rng.usize(..3000), Mode::Standard);
        let mask = Key::EXACT;
        let receive = world.receive(0, Pattern { key, mask }, 3000);
        world.settle();
        let receive = world.ledger.borrow().receives[receive];
        assert_eq!(receive.message, Some(wanted));
        assert_eq!(receive.outcome, Some(Outcome::Done));
        world.drain(400);
        world.assert_all_ended();
    });
}

#[test]
fn blocking_sends_finish_unreceived_up_to_the_limit_whatever_came_before() {
    for_each_seed(400, |mut rng| {
        let limit = rng.usize(2000..20_000);
        let mut world = World::new(rng.fork(), 2, limit);
        let (key, longest) = (Key::new(0, 1, 0), longest_eager(&world));
        for _ in 0..rng.usize(..3) * 30 {
            let id = world.send(0, key, rng.usize(..=longest), Mode::Standard);
            if rng.u8(..4) == 0 {
                world.cancel_send(id);
            }
            match rng.bool() {
                true => world.settle(),
                false => world.poll(rng.usize(..2)),
            }
        }
        world.drain(longest);
        assert_buffers(&mut world, 1, limit);
    });
}

#[test]
fn a_sender_gives_back_its_credit_with_its_farewell() {
    for_each_seed(100, |rng| {
        let mut world = World::new(rng, 3, 20_000);
        for _ in 0..20 {
            world.send(0, Key::new(0, 1, 0), 64, Mode::Standard);
        }
        world.drain(64);
        // This keeps it from leaving, which not every network would report.
        world.send(2, Key::new(0, 1, 0), 0, Mode::Synchronous);
        world.begin_close(1);
        world.settle();
        assert_buffers(&mut world, 2, 20_000);
    });
}

#[test]
fn long_scattered_messages_to_self_are_whole() {
    for_each_seed(16, |mut rng| {
        let mut world = World::new(rng.fork(), 1, 1 << 20);
        for len in [40_000, 300_000, 5 << 20] {
            world.send(0, Key::default(), len, Mode::Standard);
        }
        let most = [400_000, 6 << 20][rng.usize(..2)];
        world.drain(rng.usize(30_000..most));
        world.assert_all_ended();
    });
}

/// Sends to rank 0, which polls but does not receive, until `room` is used up.
pub fn assert_buffers(world: &mut World, from: u32, mut room: usize) {
    let (key, longest) = (Key::new(0, from, 0), longest_eager(world));
    loop {
        let len = world.rng.usize(..=longest);
        let Some(left) = room.checked_sub(len + ENTRY) else {
            break;
        };
        let id = world.send(0, key, len, Mode::Standard);
        world.wait_for_send(id);
        let outcome = world.message(id).outcome;
        assert_eq!(outcome, Some(Outcome::Done), "{len} bytes, {room} free");
        room = left;
    }
}

fn longest_eager(world: &World) -> usize {
    let limits = world.fabric.weather.limits;
    limits.eager.max(limits.short)
}
