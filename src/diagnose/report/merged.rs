//! All ranks' figures together, with their calls named. These names are those of the JSON.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::profile::{Cost, Link, Profile, Snapshot};
use super::units;
use crate::diagnose::stack::{Frame, Sources};

const MOST_SITES: usize = 100;

/// An `Extent` says how much of the job a report covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Extent {
    #[default]
    Whole,
    /// From its start, but it had not ended.
    Partial,
    /// The time for which `tagmq report` watched it.
    Watched,
}

/// A `Report` is what the page and the JSON show.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    pub program: String,
    pub command: String,
    pub job: String,
    /// When the figures begin.
    pub date: String,
    pub partial: bool,
    pub extent: Extent,
    /// How many ranks the job had.
    pub size: u32,
    /// In order. A rank that was lost is missing.
    pub ranks: Vec<Profile>,
    /// The longest first.
    pub sites: Vec<CallSite>,
}

/// A `CallSite` is a place from which the program calls MPI, with its cost over all ranks.
#[derive(Clone, Debug, Default, Serialize)]
pub struct CallSite {
    pub call: String,
    pub location: Option<String>,
    pub stack: Vec<Frame>,
    #[serde(flatten)]
    pub cost: Cost,
}

impl CallSite {
    /// Such as `MPI_Recv at halo.c:13`.
    pub fn title(&self) -> String {
        match &self.location {
            Some(location) => format!("{} at {location}", self.call),
            None => self.call.clone(),
        }
    }
}

impl Report {
    pub fn new(
        Snapshot { job, mut accounts }: Snapshot,
        extent: Extent,
        sources: &mut Sources,
    ) -> Self {
        accounts.sort_by_key(|it| it.profile.rank);
        let mut costs = HashMap::<_, Cost>::new();
        for (call, cost) in accounts.iter().flat_map(|it| &it.calls) {
            costs.entry(call).or_default().add(cost);
        }
        sources.prepare(costs.keys().copied());
        let mut sites = HashMap::<_, Cost>::new();
        for (call, cost) in costs {
            let name = call.name.as_deref().unwrap_or("an MPI call");
            sites
                .entry((name, sources.frames(call)))
                .or_default()
                .add(&cost);
        }
        let mut sites = Vec::from_iter(sites.into_iter().map(|((call, stack), cost)| CallSite {
            call: call.into(),
            location: stack.first().map(Frame::place),
            stack,
            cost,
        }));
        sites.sort_by(|left, right| right.cost.seconds.total_cmp(&left.cost.seconds));
        sites.truncate(MOST_SITES);

        let mut ranks = Vec::from_iter(accounts.into_iter().map(|it| it.profile));
        let seconds = ranks.iter().map(|it| it.seconds).fold(0.0, f64::max);
        // Each sent its figures on entering `MPI_Finalize`, and there waits for the last.
        for rank in ranks.iter_mut().filter(|_| extent == Extent::Whole) {
            rank.finalize_seconds += seconds - rank.seconds;
            rank.seconds = seconds;
        }
        Self {
            program: job.program,
            command: job.command,
            job: job.id,
            date: units::date(job.time.saturating_sub(seconds as u64)),
            partial: extent != Extent::Whole,
            extent,
            size: job.size,
            ranks,
            sites,
        }
    }

    pub fn seconds(&self) -> f64 {
        self.ranks.iter().map(|it| it.seconds).fold(0.0, f64::max)
    }

    pub fn mean(&self, figure: impl Fn(&Profile) -> f64) -> f64 {
        self.per_rank(self.ranks.iter().map(figure).sum())
    }

    pub fn per_rank(&self, sum: f64) -> f64 {
        sum / self.ranks.len().max(1) as f64
    }

    /// Each kind of call with its seconds on the mean rank, the longest first.
    pub fn calls(&self) -> Vec<(&str, f64)> {
        let mut calls = BTreeMap::<&str, f64>::new();
        for rank in &self.ranks {
            let collectives = rank.collective_seconds.iter();
            let collectives = collectives.map(|(name, time)| (&**name, *time));
            let others = [
                ("point-to-point calls", rank.point_to_point_seconds),
                ("file I/O", rank.file_seconds),
                ("calls on windows", rank.window_seconds),
                ("MPI_Finalize", rank.finalize_seconds),
            ];
            for (name, seconds) in collectives.chain(others).filter(|(_, it)| *it > 0.0) {
                *calls.entry(name).or_default() += self.per_rank(seconds);
            }
        }
        let mut calls = Vec::from_iter(calls);
        calls.sort_by(|left, right| right.1.total_cmp(&left.1));
        calls
    }

    /// Each link, with the rank that it belongs to.
    pub fn links(&self) -> impl Iterator<Item = (u32, &Link)> {
        (self.ranks.iter()).flat_map(|own| own.peers.iter().map(|link| (own.rank, link)))
    }

    /// Those for which the figure is not 0, the largest first.
    pub fn heaviest_links(&self, figure: fn(&Link) -> f64) -> Vec<(u32, &Link)> {
        let mut links = Vec::from_iter(self.links().filter(|(_, link)| figure(link) > 0.0));
        links.sort_by(|left, right| figure(right.1).total_cmp(&figure(left.1)));
        links
    }
}
