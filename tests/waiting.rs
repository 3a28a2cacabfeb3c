//! The waiting policy in virtual time: one rank on one core, and a peer that ends its wait.

use std::cell::Cell;
use std::time::{Duration, Instant};

use rstest::rstest;
use tagmq::Settings;
use tagmq::internals::worker::wait::*;

const MICRO: Duration = Duration::from_micros(1);
const MILLI: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_nanos(250);
/// From a ring, or the end of a nap, to the sleeper's next poll.
const WAKING: Duration = Duration::from_micros(100);

/// Who else wants the rank's core, and so how long a yield takes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Neighbour {
    None,
    Waits,
    Computes,
}

#[derive(Clone, Copy, Debug)]
struct Scene {
    kind: WaitKind,
    cores: Cores,
    setting: &'static str,
    neighbour: Neighbour,
    may_sleep: bool,
    unannounced: Unannounced,
    host: Option<Host>,
    /// Other messages keep arriving until this time.
    traffic_until: Duration,
    /// When the peer's store becomes visible.
    arrival: Duration,
    /// When the peer reads the doorbell, which without a fence may be earlier.
    ring: Option<Duration>,
}

/// A library above us, whose progress the wait must run.
#[derive(Clone, Copy, Debug)]
struct Host {
    source: WaitSource,
    serves_others: bool,
    has_background_work: bool,
    has_operations: bool,
}

#[derive(Debug, Default)]
struct History {
    /// The longest time without a run of the host's progress.
    host_gap: Duration,
    /// From the arrival to the poll that found it.
    delay: Duration,
    /// The time for which the rank held its core.
    busy: Duration,
    yields: u32,
    armings: Vec<Duration>,
    naps: Vec<Duration>,
}

impl Scene {
    fn ending_at(arrival: Duration) -> Self {
        Self {
            kind: WaitKind::Blocking,
            cores: Cores::default(),
            setting: "auto",
            neighbour: Neighbour::None,
            may_sleep: true,
            unannounced: Unannounced::default(),
            host: None,
            traffic_until: Duration::ZERO,
            arrival,
            ring: Some(arrival),
        }
    }

    fn random(rng: &mut fastrand::Rng) -> Self {
        let kinds = [WaitKind::Blocking, WaitKind::Background, WaitKind::Closing];
        let neighbours = [Neighbour::None, Neighbour::Waits, Neighbour::Computes];
        Self {
            kind: kinds[rng.usize(..3)],
            cores: Cores {
                is_oversubscribed: rng.u8(..3) == 0,
                is_throttled: rng.u8(..4) == 0,
            },
            setting: ["auto", "auto", "sleep"][rng.usize(..3)],
            neighbour: neighbours[rng.usize(..3)],
            ..Self::ending_at(MICRO * (rng.u32(..1 << 20) >> rng.u32(..16)))
        }
    }

    fn yield_time(&self) -> Duration {
        match self.neighbour {
            Neighbour::None => MICRO,
            Neighbour::Waits => 5 * MICRO,
            Neighbour::Computes => 3 * MILLI,
        }
    }

    /// The longest that an event which is rung for may go unnoticed.
    fn promptly(&self) -> Duration {
        self.yield_time().max(WAKING) + 2 * POLL
    }

    fn run(&self) -> History {
        let (start, preemptions) = (Instant::now(), Cell::new(0));
        let mut settings = Settings::default();
        settings.set("wait", self.setting).unwrap();
        let mut crowding = Crowding::new(self.cores, &settings);
        let (mut policy, mut history) = (WaitPolicy::new(self.kind), History::default());
        let (mut now, mut rounds, mut round_at) =
            (Duration::ZERO, HostRounds::default(), Duration::ZERO);
        let mut has_slept = false;
        while now < self.arrival {
            if let Some(host) = self.host
                && rounds.is_round_due(std::mem::take(&mut has_slept))
                && rounds.begin_round(|| host.source, host.work())
            {
                history.host_gap = history.host_gap.max(now - round_at);
                round_at = now;
            }
            (now, history.busy) = (now + POLL, history.busy + POLL);
            let has_moved = now < self.traffic_until;
            let (is_busy, may_sleep) = match self.host {
                Some(_) => (rounds.count_poll(has_moved), rounds.may_sleep()),
                None => (has_moved, self.may_sleep),
            };
            if !policy.count_poll(is_busy, &crowding) {
                continue;
            }
            let armed_at = history.armings.last();
            let ring = self
                .ring
                .filter(|at| armed_at.is_some_and(|armed| armed <= at));
            let is_about_to_sleep = policy.is_about_to_sleep(start + now);
            let seen = Observation {
                may_sleep,
                has_rung: ring.is_some_and(|at| at <= now),
                unannounced: is_about_to_sleep.then_some(Unannounced {
                    is_polled: self.unannounced.is_polled || rounds.is_polled(),
                    ..self.unannounced
                }),
                preemptions: || preemptions.get(),
            };
            match policy.next(start + now, seen, &mut crowding) {
                Step::Spin => {}
                Step::Arm => history.armings.push(now),
                Step::Yield => {
                    preemptions
                        .set(preemptions.get() + u64::from(self.neighbour != Neighbour::None));
                    (now, history.yields) = (now + self.yield_time(), history.yields + 1);
                }
                Step::Sleep(nap) => {
                    assert!(armed_at.is_some() && nap <= self.kind.limits().nap);
                    history.naps.push(nap);
                    has_slept = true;
                    now = ring.map_or(now + nap, |at| at.clamp(now, now + nap)) + WAKING;
                }
            }
        }
        history.host_gap = history.host_gap.max(now - round_at);
        history.delay = now - self.arrival;
        history
    }
}

impl Host {
    fn work(self) -> HostWork<impl Fn() -> bool> {
        HostWork {
            serves_others: self.serves_others,
            has_background_work: self.has_background_work,
            has_operations: move || self.has_operations,
        }
    }
}

fn for_each_scene(count: u64, check: impl Fn(Scene, &mut fastrand::Rng)) {
    for seed in 0..count {
        let mut rng = fastrand::Rng::with_seed(seed);
        check(Scene::random(&mut rng), &mut rng);
    }
}

#[test]
fn a_ring_ends_any_wait_promptly() {
    for_each_scene(300, |scene, _| {
        assert!(scene.run().delay <= scene.promptly(), "{scene:?}");
    });
}

/// The sender reads the doorbell just before it is armed, and its store lands just after.
#[test]
fn no_wake_up_is_lost_to_a_sender_without_a_fence() {
    for_each_scene(100, |scene, rng| {
        let (arrival, ring) = (SECOND / 4, None);
        let armings = Scene {
            arrival,
            ring,
            ..scene
        }
        .run()
        .armings;
        let ring = armings[rng.usize(..armings.len())] - Duration::from_nanos(1);
        let (arrival, ring) = (ring + MICRO * rng.u32(..=4), Some(ring));
        let scene = Scene {
            arrival,
            ring,
            ..scene
        };
        assert!(scene.run().delay <= scene.promptly(), "{scene:?}");
    });
}

#[test]
fn what_nobody_rings_for_is_found_within_a_bound() {
    for_each_scene(400, |mut scene, rng| {
        scene.ring = None;
        let bound = match rng.u8(..4) {
            0 => scene.kind.limits().nap,
            1 => *scene.unannounced.next_wake.insert(MICRO * rng.u32(..5000)),
            2 => {
                scene.unannounced.has_transfers = true;
                scene.arrival
            }
            _ => {
                scene.unannounced.is_polled = true;
                MILLI.min(scene.arrival / 8)
            }
        };
        let bound = bound.max(50 * MICRO) + scene.promptly();
        assert!(scene.run().delay <= bound, "{scene:?}");
    });
}

#[test]
fn the_hosts_progress_runs_at_a_bounded_interval_whether_we_are_busy_or_asleep() {
    use WaitSource::*;
    for_each_scene(400, |mut scene, rng| {
        let host = Host {
            source: [Engine, Engine, Collective, Schedule, Foreign][rng.usize(..5)],
            serves_others: rng.u8(..4) == 0,
            has_background_work: rng.bool(),
            has_operations: rng.bool(),
        };
        (scene.kind, scene.host) = (WaitKind::Blocking, Some(host));
        scene.arrival = scene.arrival.min(SECOND / 8);
        scene.ring = Some(scene.arrival);
        scene.traffic_until = scene.arrival / 8 * rng.u32(..=8);
        let must_poll = host.serves_others
            || host.source == Foreign
            || host.source == Collective && !host.has_operations;
        let is_polled = host.has_background_work || host.source == Schedule && !host.has_operations;
        let nap = match (must_poll, is_polled) {
            (true, _) => Duration::ZERO,
            (false, true) => MILLI + WAKING,
            (false, false) => 100 * MILLI + WAKING,
        };
        let polls = if host.source == Engine && !host.serves_others {
            18
        } else {
            1
        };
        let bound = nap + polls * (POLL + scene.yield_time());
        assert!(scene.run().host_gap <= bound, "{scene:?}");
        assert!(scene.run().delay <= scene.promptly(), "{scene:?}");
    });
}

#[rstest]
#[case::quick_calls(MICRO / 10, false, 64)]
#[case::beside_a_window(MICRO / 10, true, 8)]
#[case::slower_calls(40 * MICRO, false, 5)]
#[case::rare_calls(400 * MICRO, false, 1)]
fn calls_that_never_wait_run_the_hosts_progress_too(
    #[case] gap: Duration,
    #[case] serves_others: bool,
    #[case] calls: u32,
) {
    let (mut now, mut interval) = (Instant::now(), HostInterval::default());
    // They were quick at first.
    for gap in [MICRO / 10, MICRO / 10, gap] {
        now += gap * interval.next(now, serves_others);
    }
    assert_eq!(interval.next(now, serves_others), calls);
}

#[test]
fn a_loop_of_empty_tests_yields_seldom_until_its_core_proves_shared() {
    let (now, mut crowding) = (
        Instant::now(),
        Crowding::new(Cores::default(), &Settings::default()),
    );
    let tests = |crowding: &mut Crowding| (1..).find(|_| crowding.count_test(false));
    assert_eq!(
        [(); 2].map(|()| tests(&mut crowding)),
        [Some(8192), Some(1024)]
    );
    crowding.begin_probe(now, || 0);
    crowding.end_yield(5 * MICRO, now + 5 * MICRO, || 1);
    assert!(!crowding.count_test(true));
    assert_eq!([(); 2].map(|()| tests(&mut crowding)), [Some(8), Some(8)]);
}

#[test]
fn a_long_wait_gives_up_its_core() {
    for_each_scene(40, |scene, _| {
        let (arrival, ring) = (60 * SECOND, None);
        let busy = Scene {
            arrival,
            ring,
            ..scene
        }
        .run()
        .busy;
        assert!(
            busy <= scene.kind.limits().spin + arrival / 500,
            "{scene:?}"
        );
    });
}

#[rstest]
#[case::short(7 * MILLI, "auto", true)]
#[case::told_to_spin(SECOND / 10, "spin", true)]
#[case::with_no_doorbell(SECOND / 10, "sleep", false)]
fn some_blocking_calls_never_sleep(
    #[case] arrival: Duration,
    #[case] setting: &'static str,
    #[case] may_sleep: bool,
) {
    let scene = Scene {
        setting,
        may_sleep,
        ..Scene::ending_at(arrival)
    };
    assert_eq!(scene.run().naps, []);
}

#[test]
fn a_shared_core_is_found_out_and_left_to_the_other_thread() {
    let beside = |neighbour| {
        Scene {
            neighbour,
            ..Scene::ending_at(7 * MILLI)
        }
        .run()
    };
    assert!(beside(Neighbour::None).yields < 25);
    assert!(beside(Neighbour::Waits).busy < MILLI / 2);
    // Each yield would hand it a whole time slice.
    let scene = Scene {
        neighbour: Neighbour::Computes,
        ..Scene::ending_at(SECOND / 50)
    };
    let history = scene.run();
    assert!(history.yields <= 2 && history.busy < MILLI && history.delay <= WAKING + 2 * POLL);
}

#[rstest]
fn a_call_that_must_not_block_stays_only_while_payload_moves(
    #[values(WaitKind::Test, WaitKind::Helper)] kind: WaitKind,
    #[values(false, true)] is_oversubscribed: bool,
) {
    let cores = Cores {
        is_oversubscribed,
        is_throttled: false,
    };
    let (start, crowding) = (Instant::now(), Crowding::new(cores, &Settings::default()));
    let length = |moves_for| {
        let mut budget = PollBudget::new(kind);
        let mut times = (0..).map(|polls| MICRO * polls);
        times.find(|&now| !budget.allows_another(start + now, now <= moves_for, &crowding))
    };
    let gap = if is_oversubscribed {
        MICRO
    } else {
        kind.limits().spin
    };
    assert_eq!(length(MILLI), Some(MILLI + gap));
    assert_eq!(length(SECOND), Some(20 * MILLI));
}

/// The helper's naps after one ring, while its turns all end alike.
fn helper_naps(
    is_progress_thread: bool,
    is_program_polling: bool,
    turn: Turn,
) -> Vec<Option<Duration>> {
    let mut now = Instant::now();
    let mut schedule = HelperSchedule::new(now, is_progress_thread);
    let nap = |count| {
        let seen = Awakening {
            was_rung: count == 0,
            is_program_polling,
        };
        let nap = schedule.next(now, seen, seen.needs_turn().then_some(turn));
        now += nap.unwrap_or(SECOND) + WAKING;
        nap
    };
    (0..100).map(nap).collect()
}

#[rstest]
#[case::nothing_to_do(false, false, Turn::Idle, None)]
#[case::network_peers(false, false, Turn::Listening, Some(50 * MILLI))]
#[case::work_that_needs_polls(false, false, Turn::Unfinished, Some(2 * MILLI))]
#[case::work_that_the_program_does(false, true, Turn::Unfinished, Some(50 * MILLI))]
#[case::more_to_move(false, false, Turn::Again, Some(Duration::ZERO))]
#[case::progress_thread(true, false, Turn::Idle, Some(50 * MILLI))]
#[case::progress_thread_beside_polls(true, true, Turn::Idle, Some(MILLI))]
fn the_helper_backs_off_as_far_as_its_work_allows(
    #[case] is_progress_thread: bool,
    #[case] is_program_polling: bool,
    #[case] turn: Turn,
    #[case] longest: Option<Duration>,
) {
    let naps = helper_naps(is_progress_thread, is_program_polling, turn);
    assert!(naps.is_sorted());
    assert_eq!(naps.last(), Some(&longest));
}
