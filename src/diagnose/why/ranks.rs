//! Sets of world ranks, kept and printed as ranges.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A rank in `MPI_COMM_WORLD`.
pub type Rank = u32;

/// Ranges beyond this many are not printed.
const RANGES_SHOWN: usize = 4;

/// A `RankSet` keeps inclusive ranges, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RankSet(Vec<(Rank, Rank)>);

impl RankSet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        let lengths = self.0.iter().map(|&(low, high)| (high - low) as usize + 1);
        lengths.sum()
    }

    pub fn first(&self) -> Option<Rank> {
        self.0.first().map(|&(low, _)| low)
    }

    pub fn contains(&self, rank: Rank) -> bool {
        let at = self.0.partition_point(|&(_, high)| high < rank);
        self.0.get(at).is_some_and(|&(low, _)| low <= rank)
    }

    pub fn iter(&self) -> impl Iterator<Item = Rank> + '_ {
        self.0.iter().flat_map(|&(low, high)| low..=high)
    }

    pub fn filter(&self, keep: impl Fn(Rank) -> bool) -> Self {
        self.iter().filter(|&rank| keep(rank)).collect()
    }

    /// Whether a set that came from another process is in order, and within a job of `size`.
    pub(super) fn fits(&self, size: Rank) -> bool {
        self.0.iter().all(|&(low, high)| low <= high && high < size)
            && self.0.is_sorted_by(|one, next| one.1 < next.0)
    }
}

impl FromIterator<Rank> for RankSet {
    fn from_iter<I: IntoIterator<Item = Rank>>(ranks: I) -> Self {
        let mut ranks = Vec::from_iter(ranks);
        ranks.sort_unstable();
        let mut ranges: Vec<(Rank, Rank)> = Vec::new();
        for rank in ranks {
            match ranges.last_mut() {
                Some((_, high)) if rank - *high <= 1 => *high = rank,
                _ => ranges.push((rank, rank)),
            }
        }
        Self(ranges)
    }
}

/// `rank 4`, `ranks 0-3,5-63`, or `32 ranks (0,2,4,...)`.
impl fmt::Display for RankSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |count| {
            let ranges = self
                .0
                .iter()
                .take(count)
                .map(|&(low, high)| match high - low {
                    0 => format!("{low}"),
                    _ => format!("{low}-{high}"),
                });
            Vec::from_iter(ranges).join(",")
        };
        match self.len() {
            1 => write!(formatter, "rank {}", list(1)),
            _ if self.0.len() <= RANGES_SHOWN => write!(formatter, "ranks {}", list(RANGES_SHOWN)),
            len => write!(formatter, "{len} ranks ({},...)", list(RANGES_SHOWN - 1)),
        }
    }
}
