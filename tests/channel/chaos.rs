//! Random traffic over random fabrics.

use std::time::Duration;

use fastrand::Rng;
use tagmq::internals::engine::Moved;

use crate::job::{Job, SECOND, TIMEOUT};
use crate::world::{Item, Shared, Traits, peer};

const RANKS: usize = 3;

#[test]
fn everything_arrives_once_whole_and_in_order() {
    for seed in 0..150 {
        let job = run(seed, Sources::Named, |_, _| ());
        job.assert_no_loss();
        check(&job, seed);
    }
}

#[test]
fn after_any_fault_everything_has_arrived_or_its_peer_is_reported_lost() {
    let mut losses = 0;
    for seed in 1000..1100 {
        let job = run(seed, Sources::Named, |job, random| {
            let victim = random.usize(..RANKS);
            match random.u8(..4) {
                0 => job.kill(victim),
                1 => job.world.lock().node(victim).is_cut_off = true,
                2 => job.world.lock().packets_to_garble = 1,
                // A fabric names only the peers that it has been given.
                _ if !job.knows(victim, (victim + 1) % RANKS) => job.kill(victim),
                _ => (job.world.lock()).post(victim, Item::Broken(peer((victim + 1) % RANKS))),
            }
        });
        check(&job, seed);
        losses += usize::from(job.ranks.iter().any(|rank| !rank.log.lost.is_empty()));
    }
    assert!(losses > 90, "only {losses} of the faults had any effect");
}

#[test]
fn after_a_reset_all_has_arrived_or_a_loss_is_reported_though_nobody_names_a_peer() {
    let mut losses = 0;
    for seed in 2000..2060 {
        let job = run(seed, Sources::Any, |job, random| {
            let to = random.usize(..RANKS);
            (0..RANKS).for_each(|from| job.world.lock().reset(from, to));
        });
        check(&job, seed);
        losses += usize::from(job.ranks.iter().any(|rank| !rank.log.lost.is_empty()));
    }
    assert!(losses > 30, "only {losses} of the resets lost anything");
}

/// Whether the last receives name their peers.
#[derive(PartialEq)]
enum Sources {
    Named,
    Any,
}

/// Runs until all is quiet, with `fault` striking once on the way.
fn run(seed: u64, sources: Sources, fault: impl Fn(&mut Job, &mut Rng)) -> Job {
    let mut random = Rng::with_seed(seed);
    let mut job = Job::open(Shared::new(Traits::any(&mut random), seed), RANKS);
    for (index, step) in (0..RANKS).flat_map(|index| (1..RANKS).map(move |step| (index, step))) {
        let (other, ready_at) = (
            (index + step) % RANKS,
            Duration::from_micros(random.u64(..3000)),
        );
        match job.ranks[index].network.connects_on_first_use() && random.bool() {
            true => job.connect_later(index, other, ready_at),
            false => job.connect(index, [other]),
        }
    }
    let (strike, mut posted, mut offered) = (random.usize(..300), Vec::new(), Vec::new());
    for turn in 0..400 {
        if turn == strike {
            fault(&mut job, &mut random);
        }
        job.world.lock().now += Duration::from_micros(random.u64(..3).pow(8));
        let one = random.usize(..RANKS);
        let other = (one + random.usize(1..RANKS)) % RANKS;
        match random.u8(..12) {
            _ if job.ranks[one].is_stopped => {}
            0..3 => {
                for _ in 0..random.usize(1..12) {
                    let len = random.usize(..=984) >> random.u32(..10);
                    job.ranks[one].send(other, len);
                }
            }
            // A transfer follows a record that has been delivered.
            3 | 5 if !job.knows(one, other) || !job.knows(other, one) => {}
            3 => posted.extend(job.post(other, one, random.usize(1..20_000))),
            4 if !posted.is_empty() => {
                let number = posted.swap_remove(random.usize(..posted.len()));
                job.start(number);
            }
            5 => offered.extend(job.offer(one, other, random.usize(1..5000))),
            6 if !offered.is_empty() => {
                let number = offered.swap_remove(random.usize(..offered.len()));
                job.answer(number, random.u8(..4) > 0);
            }
            _ => _ = job.ranks[one].poll(),
        }
    }
    posted.into_iter().for_each(|number| job.start(number));
    offered
        .into_iter()
        .for_each(|number| job.answer(number, true));
    for (index, rank) in job.ranks.iter_mut().enumerate() {
        rank.awaits
            .extend((0..RANKS).filter(|&other| other != index && sources == Sources::Named));
    }
    for _ in 0..300 {
        job.step(Duration::from_millis(2));
    }
    for _ in 0..(4 * TIMEOUT).as_secs() * 10 {
        job.step(SECOND / 10);
    }
    // Whoever waits pings now and then.
    job.ranks.iter_mut().for_each(|rank| rank.awaits.clear());
    job.run_for(3 * SECOND);
    job
}

fn check(job: &Job, seed: u64) {
    let running = || job.ranks.iter().enumerate().filter(|it| !it.1.is_stopped);
    for (index, rank) in running() {
        assert!(rank.log.lent.is_empty(), "seed {seed}: a transfer hangs");
        assert!(!rank.network.has_unfinished(), "seed {seed}");
        for other in (0..RANKS).filter(|it| *it != index && !rank.log.lost.contains_key(it)) {
            let sender = &job.ranks[other];
            assert!(!sender.is_stopped, "seed {seed}: a death went unnoticed");
            assert_eq!(rank.heard(other), sender.given(index), "seed {seed}");
            assert_eq!(rank.unsettled(other), 0, "seed {seed}");
        }
    }
    for (number, transfer) in job.transfers.iter().enumerate() {
        let moved = job.ranks[transfer.to].log.moved.get(&(number as u32));
        let is_intact = transfer.target == transfer.source;
        assert!(is_intact || moved != Some(&Moved::Whole), "seed {seed}");
    }
}
