//! Turns the figures of several jobs into rows that claim no more than their spread supports.

use super::cases::{Case, Unit};

/// A smaller difference is not worth a claim, however steady.
const LEAST_CLAIM: f64 = 1.1;

/// One case's seconds per message, over all jobs on one layer.
#[derive(Clone, Copy)]
pub struct Spread {
    best: f64,
    median: f64,
    worst: f64,
}

/// What held for every pair of jobs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Claim {
    Faster(f64),
    Slower(f64),
    Unclear,
}

impl Spread {
    /// There must be at least one figure.
    pub fn of(seconds: impl IntoIterator<Item = f64>) -> Self {
        let mut seconds = Vec::from_iter(seconds);
        seconds.sort_by(f64::total_cmp);
        let count = seconds.len();
        Self {
            best: seconds[0],
            median: (seconds[(count - 1) / 2] + seconds[count / 2]) / 2.0,
            worst: seconds[count - 1],
        }
    }

    fn text(self, case: &Case) -> String {
        let all = [self.median, self.best, self.worst];
        let (unit, [median, one, other]) = match case.unit {
            Unit::Time => ("ns", all.map(|seconds| seconds * 1e9)),
            Unit::Bandwidth => ("MB/s", all.map(|seconds| case.size as f64 / seconds / 1e6)),
        };
        let (low, high) = (one.min(other), one.max(other));
        format!(
            "{median:>7.0} {unit:4} {:13}",
            format!("({low:.0}-{high:.0})")
        )
    }
}

impl Claim {
    pub fn of(ours: Spread, theirs: Spread) -> Self {
        let rounded_down = |ratio: f64| (ratio * 10.0).floor() / 10.0;
        match (theirs.best / ours.worst, ours.best / theirs.worst) {
            (ratio, _) if ratio >= LEAST_CLAIM => Self::Faster(rounded_down(ratio)),
            (_, ratio) if ratio >= LEAST_CLAIM => Self::Slower(rounded_down(ratio)),
            _ => Self::Unclear,
        }
    }
}

pub fn heading(other_layer: &str) -> String {
    format!(
        "{:35}{:>12}{other_layer:>27}{:15}tagmq is at least",
        "", "tagmq", ""
    )
}

pub fn row(case: &Case, ours: Spread, theirs: Spread) -> String {
    let claim = match Claim::of(ours, theirs) {
        Claim::Faster(ratio) => format!("{ratio:.1}x faster"),
        Claim::Slower(ratio) => format!("{ratio:.1}x slower"),
        Claim::Unclear => "no clear difference".into(),
    };
    format!(
        "{:35}{} {} {claim}",
        case.name,
        ours.text(case),
        theirs.text(case)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_must_hold_between_the_two_closest_jobs() {
        let claim =
            |ours: [f64; 4], theirs: [f64; 4]| Claim::of(Spread::of(ours), Spread::of(theirs));
        assert_eq!(claim([1.0, 1.0, 1.0, 3.3], [3.1; 4]), Claim::Unclear);
        assert_eq!(claim([1.0; 4], [1.05; 4]), Claim::Unclear);
        assert_eq!(
            claim([1.0, 2.0, 1.0, 1.0], [9.0, 3.19, 9.0, 9.0]),
            Claim::Faster(1.5)
        );
        assert_eq!(
            claim([4.0, 5.0, 6.0, 7.0], [1.0, 2.0, 1.0, 1.0]),
            Claim::Slower(2.0)
        );
    }
}
