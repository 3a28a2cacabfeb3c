//! Adds up one rank's calls and messages.

use std::collections::BTreeMap;
use std::time::Duration;

use super::profile::{Link, Profile};

/// A rank reports its heaviest links only, so that the report grows no faster than the job.
const MOST_LINKS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    PointToPoint,
    Collective(&'static str),
}

#[derive(Default)]
pub struct Recorder {
    point_to_point: Duration,
    collectives: BTreeMap<&'static str, Duration>,
    links: BTreeMap<u32, Link>,
    sizes: BTreeMap<u64, u64>,
}

impl Recorder {
    pub fn spent(&mut self, activity: Activity, time: Duration) {
        match activity {
            Activity::PointToPoint => self.point_to_point += time,
            Activity::Collective(name) => *self.collectives.entry(name).or_default() += time,
        }
    }

    /// Says whom part of the time that was spent went on waiting for.
    pub fn waited(&mut self, rank: u32, time: Duration) {
        self.link(rank).waited_seconds += time.as_secs_f64();
    }

    pub fn sent(&mut self, rank: u32, bytes: u64) {
        let link = self.link(rank);
        link.messages += 1;
        link.bytes = link.bytes.saturating_add(bytes);
        let rounded = bytes.checked_next_power_of_two().unwrap_or(u64::MAX);
        *self
            .sizes
            .entry(if bytes == 0 { 0 } else { rounded })
            .or_default() += 1;
    }

    fn link(&mut self, rank: u32) -> &mut Link {
        let fresh = Link {
            rank,
            ..Link::default()
        };
        self.links.entry(rank).or_insert(fresh)
    }

    /// Fills in a profile that already says whose it is, and how long the rank ran.
    pub fn finish(self, mut profile: Profile, transport: impl Fn(u32) -> &'static str) -> Profile {
        let mut links = Vec::from_iter(self.links.into_values());
        for link in links.iter().filter(|link| link.messages > 0) {
            let volume = profile.transports.entry(transport(link.rank).into());
            volume.or_default().add(link.messages, link.bytes);
        }
        let bytes = links.iter().map(|it| it.bytes as f64).sum::<f64>() + 1.0;
        let waited = links.iter().map(|it| it.waited_seconds).sum::<f64>() + f64::EPSILON;
        let weight = |link: &Link| link.bytes as f64 / bytes + link.waited_seconds / waited;
        links.sort_by(|left, right| weight(right).total_cmp(&weight(left)));
        links.truncate(MOST_LINKS);
        links.sort_by_key(|link| link.rank);

        let collectives = self.collectives.into_iter();
        Profile {
            point_to_point_seconds: self.point_to_point.as_secs_f64(),
            collective_seconds: collectives
                .map(|(name, it)| (name.into(), it.as_secs_f64()))
                .collect(),
            peers: links,
            message_sizes: self.sizes,
            ..profile
        }
    }
}
