//! Drives several engines with no I/O, and holds each to a model made of plain lists.
//!
//! A failure names its seed. `SIMULATOR_SEED=N` replays that one alone, and `SIMULATOR_SCALE=N`
//! tries N times as many.

mod buffering;
mod buffers;
mod chaos;
mod closing;
mod fabric;
mod fairness;
mod hostile;
mod ledger;
mod notes;
mod world;

use std::panic::{self, RefUnwindSafe};

use fastrand::Rng;

fn for_each_seed(count: u64, simulate: impl Fn(Rng) + RefUnwindSafe) {
    let number = |name| Some(std::env::var(name).ok()?.parse::<u64>().expect(name));
    let seeds = match number("SIMULATOR_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..count * number("SIMULATOR_SCALE").unwrap_or(1),
    };
    for seed in seeds {
        let result = panic::catch_unwind(|| simulate(Rng::with_seed(seed)));
        assert!(result.is_ok(), "failed with SIMULATOR_SEED={seed}");
    }
}

#[test]
fn arbitrary_records_never_panic_an_engine() {
    for_each_seed(5000, |mut rng| {
        let mut script = [0; 800];
        rng.fill(&mut script);
        hostile::play(&script);
    });
}
