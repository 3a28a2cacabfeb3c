//! Fills a queue to some depth and empties it, beside a plain list where that can keep up.

use std::collections::VecDeque;
use std::hint::black_box;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use tagmq::internals::matching::{Key, Pattern, Posted, Unexpected};

const DEPTHS: [usize; 8] = [1, 4, 16, 64, 1000, 10_000, 100_000, 1_000_000];
const DEEPEST_LIST: usize = 1000;

#[derive(Clone, Copy)]
enum Order {
    Forward,
    Reversed,
    Random,
    /// Random, with `MPI_ANY_SOURCE` and `MPI_ANY_TAG` on a third of the receives each.
    Wildcard,
}

/// Messages with their receives, in the order queued and in the order wanted.
struct Workload {
    queued: Vec<Pattern>,
    wanted: Vec<Pattern>,
}

impl Workload {
    fn new(order: Order, depth: usize) -> Self {
        let pattern = |n: usize| {
            let (source, mask) = match (order, n % 3) {
                (Order::Wildcard, 1) => (0, Key::new(!0, 0, !0)),
                (Order::Wildcard, 2) => (n as u32, Key::new(!0, !0, 1 << 31)),
                _ => (0, Key::EXACT),
            };
            let key = Key::new(1, source, n as u64);
            Pattern { key, mask }
        };
        let queued: Vec<_> = (0..depth).map(pattern).collect();
        let mut wanted = queued.clone();
        match order {
            Order::Forward => {}
            Order::Reversed => wanted.reverse(),
            Order::Random | Order::Wildcard => fastrand::Rng::with_seed(1).shuffle(&mut wanted),
        }
        Self { queued, wanted }
    }

    fn run(&self, queue: &mut impl Queue) {
        for (value, &pattern) in black_box(&self.queued).iter().enumerate() {
            queue.add(pattern, value);
        }
        for &pattern in black_box(&self.wanted) {
            black_box(queue.meet(pattern).expect("each has its match"));
        }
    }
}

/// A pattern stands for a receive, and its key for that receive's message.
trait Queue: Default {
    fn add(&mut self, pattern: Pattern, value: usize);
    fn meet(&mut self, pattern: Pattern) -> Option<usize>;
}

impl Queue for Posted<usize> {
    fn add(&mut self, pattern: Pattern, value: usize) {
        self.push(pattern, value);
    }

    fn meet(&mut self, pattern: Pattern) -> Option<usize> {
        self.take(pattern.key)
    }
}

impl Queue for Unexpected<usize> {
    fn add(&mut self, pattern: Pattern, value: usize) {
        self.push(pattern.key, value);
    }

    fn meet(&mut self, pattern: Pattern) -> Option<usize> {
        let handle = self.find(&pattern)?;
        Some(self.remove(handle)?.1)
    }
}

type PostedList = VecDeque<(Pattern, usize)>;
type UnexpectedList = VecDeque<(Key, usize)>;

impl Queue for PostedList {
    fn add(&mut self, pattern: Pattern, value: usize) {
        self.push_back((pattern, value));
    }

    fn meet(&mut self, pattern: Pattern) -> Option<usize> {
        let at = self.iter().position(|entry| entry.0.accepts(pattern.key))?;
        Some(self.remove(at)?.1)
    }
}

impl Queue for UnexpectedList {
    fn add(&mut self, pattern: Pattern, value: usize) {
        self.push_back((pattern.key, value));
    }

    fn meet(&mut self, pattern: Pattern) -> Option<usize> {
        let at = self.iter().position(|entry| pattern.accepts(entry.0))?;
        Some(self.remove(at)?.1)
    }
}

fn compare<Ours: Queue, List: Queue>(criterion: &mut Criterion, name: &str, order: Order) {
    let mut group = criterion.benchmark_group(name);
    group.sampling_mode(SamplingMode::Flat);
    for depth in DEPTHS {
        let workload = Workload::new(order, depth);
        let (mut ours, mut list) = (Ours::default(), List::default());
        group.throughput(Throughput::Elements(depth as u64));
        group.bench_function(BenchmarkId::new("tagmq", depth), |bencher| {
            bencher.iter(|| workload.run(&mut ours));
        });
        if depth <= DEEPEST_LIST {
            group.bench_function(BenchmarkId::new("list", depth), |bencher| {
                bencher.iter(|| workload.run(&mut list));
            });
        }
    }
}

fn main() {
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    for (name, order) in [
        ("in_order", Order::Forward),
        ("reversed", Order::Reversed),
        ("random", Order::Random),
        ("wildcard", Order::Wildcard),
    ] {
        compare::<Posted<_>, PostedList>(&mut criterion, &format!("posted/{name}"), order);
        let name = format!("unexpected/{name}");
        compare::<Unexpected<_>, UnexpectedList>(&mut criterion, &name, order);
    }
    criterion.final_summary();
}
