//! Adds up one rank's calls and messages. It has no clock: times are nanoseconds from its start.

use std::cmp::Reverse;

use super::profile::{Account, Cost, Link, Profile};
use super::timeline::{Buckets, Lane};
use crate::diagnose::stack::{Call, CallId};

/// A rank reports its heaviest links and calls only, so the report grows no faster than the job.
const MOST_LINKS: usize = 1024;
const MOST_CALLS: usize = 32;

/// How the names of the calls on windows begin.
const WINDOW_CALLS: [&str; 9] = [
    "Win_",
    "Put",
    "Get",
    "Accumulate",
    "Rput",
    "Rget",
    "Raccumulate",
    "Fetch_and_op",
    "Compare_and_swap",
];

/// An `Activity` is the part of MPI that a call belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    PointToPoint,
    Collective,
    /// A wait or a test for a nonblocking collective.
    CollectiveRequest,
    File,
    Window,
}

/// An `Entry` is the way in which a call reached us. `MPI_Sendrecv` takes three, and counts once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    Send,
    Receive,
    Other,
}

/// A `Span` is one stay in MPI.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub call: CallId,
    pub activity: Activity,
    pub entry: Entry,
    pub bytes: u64,
    pub start: u64,
    pub end: u64,
    /// The part in which nothing could move until another rank acted.
    pub waiting: u64,
}

/// A `Recorder` holds one rank's running totals.
#[derive(Clone, Default)]
pub struct Recorder {
    /// By call.
    totals: Vec<Option<Total>>,
    buckets: Buckets,
    /// By rank, up to the highest that has been dealt with.
    links: Vec<Link>,
    /// The count of empty messages, and then those of up to each power of two.
    sizes: Vec<u64>,
}

#[derive(Clone, Default)]
struct Total {
    /// Files and windows make collectives and messages, which count as theirs.
    family: Option<Activity>,
    /// By activity.
    time: [u64; 5],
    waiting: u64,
    /// By entry.
    counts: [u64; 3],
    bytes: u64,
}

impl Recorder {
    /// `call` is the one that the span numbers.
    pub fn spent(&mut self, span: Span, call: &Call) {
        let total = grown(&mut self.totals, span.call as usize).get_or_insert_with(|| Total {
            family: family(call),
            ..Total::default()
        });
        let activity = total.family.unwrap_or(span.activity);
        let time = span.end.saturating_sub(span.start);
        let waiting = span.waiting.min(time);
        total.time[activity as usize] += time;
        total.waiting += waiting;
        total.counts[span.entry as usize] += 1;
        total.bytes = total.bytes.saturating_add(span.bytes);
        match activity {
            Activity::File => self.buckets.add(Lane::File, span.start..span.end),
            Activity::Window => self.buckets.add(Lane::Window, span.start..span.end),
            _ => {
                let woken = span.start + waiting;
                self.buckets.add(Lane::Waiting, span.start..woken);
                self.buckets.add(Lane::Moving, woken..span.end);
            }
        }
    }

    /// Says whom part of the time that was spent went on waiting for.
    pub fn waited(&mut self, rank: u32, time: u64) {
        self.link(rank).waited_seconds += seconds(time);
    }

    pub fn sent(&mut self, rank: u32, bytes: u64) {
        let link = self.link(rank);
        link.messages += 1;
        link.bytes = link.bytes.saturating_add(bytes);
        let class = bytes.checked_sub(1).map_or(0, |it| 65 - it.leading_zeros());
        *grown(&mut self.sizes, class as usize) += 1;
    }

    fn link(&mut self, rank: u32) -> &mut Link {
        grown(&mut self.links, rank as usize)
    }

    /// Fills in a profile that already says whose it is, and how long the rank ran.
    pub fn finish<'a>(
        self,
        mut profile: Profile,
        call: impl Fn(CallId) -> &'a Call,
        transport: impl Fn(u32) -> &'static str,
    ) -> Account {
        let links = (0..)
            .zip(self.links)
            .filter(|(_, link)| *link != Link::default());
        let mut links = Vec::from_iter(links.map(|(rank, link)| Link { rank, ..link }));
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
        let sizes = [0]
            .into_iter()
            .chain((0..).map(|power| 2_u64.saturating_pow(power)));
        let sizes = sizes.zip(self.sizes).filter(|&(_, count)| count > 0);
        (profile.peers, profile.message_sizes) = (links, sizes.collect());
        profile.timeline = self.buckets.finish((profile.seconds * 1e9) as u64);

        let totals = (0..)
            .zip(self.totals)
            .filter_map(|(id, it)| Some((call(id), it?)));
        let mut totals = Vec::from_iter(totals);
        for (call, total) in &totals {
            total.add_to(&mut profile, call);
        }
        totals.sort_by_key(|(_, total)| Reverse(total.time.iter().sum::<u64>()));
        let calls = totals.iter().take(MOST_CALLS);
        let calls = calls
            .map(|&(call, ref total)| (call.clone(), total.cost()))
            .collect();
        Account { profile, calls }
    }
}

impl Total {
    fn add_to(&self, profile: &mut Profile, call: &Call) {
        let [messages, collective, requests, file, window] = self.time.map(seconds);
        profile.point_to_point_seconds += messages;
        profile.file_seconds += file;
        profile.window_seconds += window;
        if file + window == 0.0 {
            profile.waiting_seconds += seconds(self.waiting);
        }
        let collectives = [
            (
                call.name.as_deref().unwrap_or("other collectives"),
                collective,
            ),
            ("nonblocking and neighbourhood collectives", requests),
        ];
        for (name, time) in collectives.into_iter().filter(|(_, time)| *time > 0.0) {
            *profile.collective_seconds.entry(name.into()).or_default() += time;
        }
    }

    fn cost(&self) -> Cost {
        Cost {
            calls: self.counts.into_iter().max().unwrap_or(0),
            bytes: self.bytes,
            seconds: seconds(self.time.iter().sum()),
            waiting_seconds: seconds(self.waiting),
        }
    }
}

#[inline(always)]
fn grown<T: Default>(items: &mut Vec<T>, at: usize) -> &mut T {
    if at >= items.len() {
        items.resize_with(at + 1, T::default);
    }
    &mut items[at]
}

fn family(call: &Call) -> Option<Activity> {
    match call.name.as_deref()?.strip_prefix("MPI_")? {
        name if name.starts_with("File_") => Some(Activity::File),
        name if WINDOW_CALLS.iter().any(|it| name.starts_with(it)) => Some(Activity::Window),
        _ => None,
    }
}

fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}
