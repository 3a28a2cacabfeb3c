//! Both queues against a plain list, and the growth of their work.

use std::io::Write;
use std::process::Command;

use fastrand::Rng;
use rstest::rstest;
use tagmq::internals::matching::{Handle, Key, Pattern, Posted, Unexpected};

/// Draws keys and patterns that meet often enough to be interesting.
struct Traffic {
    rng: Rng,
    tags: u64,
    masks: Vec<Key>,
}

impl Traffic {
    fn new(seed: u64, masks: usize) -> Self {
        let mut rng = Rng::with_seed(seed);
        let usual = [(!0, !0), (0, !0), (!0, 1 << 31), (0, 1 << 31)];
        let usual = usual.map(|(source, tag)| Key::new(!0, source, tag));
        let odd = std::iter::repeat_with(|| Key::new(!0, rng.u32(..), rng.u64(..) | rng.u64(..)));
        let masks = usual.into_iter().chain(odd).take(masks).collect();
        let tags = [2, 30, 1000][rng.usize(..3)];
        Self { rng, tags, masks }
    }

    fn key(&mut self) -> Key {
        let sign = u64::from(self.rng.u8(..8) == 0) << 31;
        let tag = self.rng.u64(..self.tags) | sign;
        Key::new(self.rng.u32(..3), self.rng.u32(..4), tag)
    }

    fn pattern(&mut self) -> Pattern {
        let mask = self.masks[self.rng.usize(..self.masks.len())];
        let key = self.key();
        Pattern { key, mask }
    }

    /// The queue grows and shrinks in turn, so that it is deep at times and empty at others.
    fn should_push(&mut self, step: usize) -> bool {
        self.rng.u8(..100) < [85, 45, 5, 5][step / 250 % 4]
    }

    /// Half the time, the place of some entry.
    fn aim(&mut self, len: usize) -> Option<usize> {
        self.rng.choice(0..len).filter(|_| self.rng.bool())
    }
}

/// Written apart from `Pattern::accepts`, so as to check that too.
fn accepts(Pattern { key, mask }: Pattern, other: Key) -> bool {
    let masked = |key: Key| (key.context_source & mask.context_source, key.tag & mask.tag);
    masked(key) == masked(other)
}

#[rstest]
fn posted_receives_match_as_in_a_list(#[values(1, 4, 12, 200)] masks: usize) {
    for seed in 0..20 {
        let (mut traffic, mut queue) = (Traffic::new(seed, masks), Posted::default());
        let mut list: Vec<(Handle, Pattern, usize)> = Vec::new();
        for step in 0..2500 {
            let aim = traffic.aim(list.len());
            if traffic.should_push(step) {
                let pattern = traffic.pattern();
                list.push((queue.push(pattern, step), pattern, step));
            } else if let Some(at) = aim.filter(|_| traffic.rng.u8(..3) == 0) {
                let (handle, _, value) = list.remove(at);
                assert_eq!(queue.get(handle), Some(&value), "seed {seed}");
                assert_eq!(queue.remove(handle), Some(value), "seed {seed}");
                assert_eq!(queue.remove(handle), None, "seed {seed}");
            } else {
                let key = aim.map_or_else(|| traffic.key(), |at| list[at].1.key);
                let oldest = list.iter().position(|entry| accepts(entry.1, key));
                let expected = oldest.map(|at| list.remove(at).2);
                assert_eq!(queue.take(key), expected, "seed {seed}");
            }
            assert_eq!(queue.len(), list.len(), "seed {seed}");
        }
        let expected = list.iter().map(|entry| (entry.0, entry.1, &entry.2));
        assert!(expected.eq(queue.entries()), "seed {seed}");
    }
}

#[rstest]
fn unexpected_messages_match_as_in_a_list(#[values(1, 4, 12, 200)] masks: usize) {
    for seed in 0..20 {
        let (mut traffic, mut queue) = (Traffic::new(seed, masks), Unexpected::default());
        let mut list: Vec<(Handle, Key, usize)> = Vec::new();
        for step in 0..2500 {
            if traffic.should_push(step) {
                let key = traffic.key();
                list.push((queue.push(key, step), key, step));
                continue;
            }
            let (mut pattern, aim) = (traffic.pattern(), traffic.aim(list.len()));
            pattern.key = aim.map_or(pattern.key, |at| list[at].1);
            let oldest = list.iter().position(|entry| accepts(pattern, entry.1));
            let expected = oldest.map(|at| list[at].0);
            assert_eq!(queue.find(&pattern), expected, "seed {seed}");
            // A probe, a cancel, or a receive.
            if let Some(at) = [None, aim, oldest, oldest, oldest][traffic.rng.usize(..5)] {
                let (handle, key, value) = list.remove(at);
                assert_eq!(queue.remove(handle), Some((key, value)), "seed {seed}");
                assert_eq!(queue.get(handle), None, "seed {seed}");
            }
            assert_eq!(queue.len(), list.len(), "seed {seed}");
        }
        let expected = list.iter().map(|entry| (entry.0, entry.1, &entry.2));
        assert!(expected.eq(queue.entries()), "seed {seed}");
    }
}

/// Runs itself under valgrind at two depths. A plain list would take 16 times the instructions.
#[test]
fn four_times_the_depth_takes_four_times_the_instructions() {
    if let Ok(depth) = std::env::var("MATCHING_DEPTH") {
        return fill_and_empty(depth.parse().unwrap());
    }
    if Command::new("valgrind").arg("--version").output().is_err() {
        assert!(std::env::var_os("CI").is_none(), "this test needs valgrind");
        // Not eprintln, whose output the test runner hides.
        let _ = writeln!(std::io::stderr(), "skipped a count: it needs valgrind");
        return;
    }
    let ratio = instructions(4000) / instructions(1000);
    assert!((3.0..4.5).contains(&ratio), "it took {ratio} times as many");
}

fn instructions(depth: u64) -> f64 {
    let counts = tempfile::NamedTempFile::new().unwrap();
    let output = Command::new("valgrind")
        .args(["--tool=cachegrind", "--cache-sim=no"])
        .arg(format!("--cachegrind-out-file={}", counts.path().display()))
        .arg(std::env::current_exe().unwrap())
        .arg("four_times_the_depth")
        .env("MATCHING_DEPTH", depth.to_string())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let counts = std::fs::read_to_string(counts.path()).unwrap();
    let (_, total) = counts.rsplit_once("summary:").unwrap();
    total.trim().parse().unwrap()
}

/// Keys that differ in each field, taken in the worst orders, under MPI's masks, among misses.
fn fill_and_empty(depth: u64) {
    type KeyOf = fn(u64) -> Key;
    let shapes: [(KeyOf, Key); 6] = [
        (|n| Key::new(0, 0, n), Key::EXACT),
        (|n| Key::new(0, 0, n << 16), Key::EXACT),
        (|n| Key::new(0, 0, n % 3), Key::EXACT),
        (|n| Key::new(0, n as u32 % 7, n), Key::new(!0, 0, !0)),
        (|n| Key::new(0, n as u32, n % 7), Key::new(!0, !0, 1 << 31)),
        (|n| Key::new(n as u32, 0, 0), Key::new(!0, 0, 1 << 31)),
    ];
    let absent = Key::new(!0, 0, 0);
    let reversed: Vec<_> = (0..depth).rev().collect();
    let mut shuffled = reversed.clone();
    Rng::with_seed(1).shuffle(&mut shuffled);
    for (key_of, mask) in shapes {
        for order in [&reversed, &shuffled] {
            let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
            for key in (0..depth).map(key_of) {
                posted.push(Pattern { key, mask }, ());
                unexpected.push(key, ());
            }
            for key in order.iter().map(|&n| key_of(n)) {
                assert!(posted.take(key).is_some() && posted.take(absent).is_none());
                let found = unexpected.find(&Pattern { key, mask });
                assert!(found.and_then(|found| unexpected.remove(found)).is_some());
                assert_eq!(unexpected.find(&Pattern { key: absent, mask }), None);
            }
        }
    }
}
