//! A rank's time in MPI as the job went on, in a fixed amount of memory.

use std::ops::Range;

use serde::{Deserialize, Serialize};

const STEPS: usize = 64;
/// The first steps are two to this power nanoseconds long, about a millisecond.
const FIRST_POWER: u32 = 20;

/// A `Lane` is one way to spend time in MPI.
#[derive(Clone, Copy)]
pub enum Lane {
    Waiting,
    Moving,
    File,
    Window,
}

/// A `Timeline` has the seconds in each lane, for equal steps from the start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timeline {
    pub step_seconds: f64,
    pub steps: Vec<[f32; 4]>,
}

/// `Buckets` add up nanoseconds. When they run out, each two become one.
#[derive(Clone)]
pub struct Buckets {
    power: u32,
    sums: [[u64; 4]; STEPS],
}

impl Default for Buckets {
    fn default() -> Self {
        Self {
            power: FIRST_POWER,
            sums: [[0; 4]; STEPS],
        }
    }
}

impl Buckets {
    #[inline]
    pub fn add(&mut self, lane: Lane, mut time: Range<u64>) {
        if time.end >> self.power >= STEPS as u64 {
            self.reach(time.end);
        }
        while !time.is_empty() {
            let step = time.start >> self.power;
            let end = time.end.min((step + 1) << self.power);
            self.sums[step as usize][lane as usize] += end - time.start;
            time.start = end;
        }
    }

    pub fn finish(mut self, end: u64) -> Timeline {
        self.reach(end);
        let used = &self.sums[..=(end >> self.power) as usize];
        Timeline {
            step_seconds: (1_u64 << self.power) as f64 / 1e9,
            steps: used
                .iter()
                .map(|it| it.map(|sum| sum as f32 / 1e9))
                .collect(),
        }
    }

    #[cold]
    fn reach(&mut self, time: u64) {
        while time >> self.power >= STEPS as u64 {
            let (old, power) = (self.sums, self.power + 1);
            let sum = |step: usize, lane: usize| {
                old.iter().skip(2 * step).take(2).map(|it| it[lane]).sum()
            };
            let sums = std::array::from_fn(|step| std::array::from_fn(|lane| sum(step, lane)));
            *self = Self { power, sums };
        }
    }
}
