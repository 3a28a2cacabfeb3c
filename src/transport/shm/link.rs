//! All that we hold for one local peer.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::bounce::Bounces;
use super::chooser::Chooser;
use super::distance::Distance;
use super::layout::{Head, View, Window};
use super::process::Process;
use super::ring::{Reader, Writer};
use super::segment::{Anchor, MappedWindow, Segment};
use super::staging::{Destinations, Entry, Reserve};
use super::transfer::{Incoming, Outgoing, Stall};
use crate::engine::PeerId;
use crate::transport::WorkerId;

pub struct Link {
    pub peer: PeerId,
    pub segment: Segment,
    /// `None` until the peer has given us a window and we have something to send.
    pub outlet: Option<Outlet>,
    /// Leads to that window, with the number of cells in its ring.
    pub anchor: Option<(Anchor, usize)>,
    /// Its window in our segment.
    pub window: MappedWindow,
    /// `None` while it is among those that every poll reads.
    pub inlet: Option<Inlet>,
    pub bounces: Bounces,
    pub process: Process,
    pub chooser: Chooser,
    pub incoming: VecDeque<Incoming>,
    pub outgoing: VecDeque<Outgoing>,
    pub incoming_stall: Stall,
    pub outgoing_stall: Stall,
    /// A bit for each claim slot of `window` that is in use.
    pub slots_in_use: u128,
    pub next_ticket: u64,
    pub absence: Absence,
    /// Whether it has ended and all its records have been read.
    pub is_drained: bool,
    /// Why we have had to give it up while it lives.
    pub fault: Option<String>,
}

/// The sending end of our window in the peer's segment.
pub struct Outlet {
    pub window: MappedWindow,
    pub writer: Writer,
    /// The peer's number for us.
    pub name: usize,
    pub entry: Entry,
    pub staged_until: u64,
    pub reserve: Reserve,
    pub distance: Distance,
    /// The reader's position when we last looked.
    consumed: u64,
}

/// The receiving end of the peer's window. It points into its link's mappings, so that a poll need
/// not look the link up, and is dropped before that link.
pub struct Inlet {
    pub window: NonNull<Window>,
    pub reader: Reader,
    pub sender: NonNull<Head>,
    pub staging: View,
    pub peer: PeerId,
    pub link: usize,
    /// The reader's position when the ring was last promoted, demoted or found busy.
    pub mark: u64,
    pub idle_rounds: u32,
}

/// What we have seen of a peer that holds us up.
pub struct Absence {
    /// Its heartbeat, since when that has stood still, and how long it may before we ring.
    pub watch: Option<(u32, Instant, Duration)>,
    /// How much we had read from it when we last rang.
    pub rung_at: u64,
}

/// By number. `None` once the peer has gone.
#[derive(Default)]
pub struct Links(pub Vec<Option<Link>>);

impl Links {
    #[inline(always)]
    pub fn get(&self, link: usize) -> Option<&Link> {
        self.0.get(link)?.as_ref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, link: usize) -> Option<&mut Link> {
        self.0.get_mut(link)?.as_mut()
    }
}

impl Destinations for Links {
    fn staged_until(&self, link: usize) -> u64 {
        let outlet = self.get(link).and_then(|link| link.outlet.as_ref());
        outlet.map_or(0, |outlet| outlet.staged_until)
    }

    fn has_read(&mut self, link: usize, position: u64) -> bool {
        let outlet = self.get_mut(link).and_then(|link| link.outlet.as_mut());
        outlet.is_none_or(|outlet| position <= outlet.consumed || position <= outlet.look())
    }
}

impl Link {
    pub fn new(
        segment: Segment,
        anchor: (Anchor, usize),
        window: MappedWindow,
        inlet: Inlet,
        process: Process,
        chooser: Chooser,
    ) -> Self {
        Self {
            peer: inlet.peer,
            segment,
            outlet: None,
            anchor: Some(anchor),
            window,
            inlet: Some(inlet),
            bounces: Bounces::default(),
            process,
            chooser,
            incoming: VecDeque::new(),
            outgoing: VecDeque::new(),
            incoming_stall: Stall::default(),
            outgoing_stall: Stall::default(),
            slots_in_use: 0,
            next_ticket: 0,
            absence: Absence::default(),
            is_drained: false,
            fault: None,
        }
    }

    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.segment.head().liveness.has_ended()
    }

    /// Opens the outlet if the peer has mapped us. We send only after that, so that nothing we
    /// have sent can be lost by our exit.
    pub fn find_window(&mut self, us: WorkerId, measures_distance: bool) {
        let theirs = self.segment.head();
        let known = (theirs.known.iter()).take(theirs.links.load(Ordering::Acquire) as usize);
        let name = known
            .into_iter()
            .position(|known| known.load(Ordering::Acquire) == us.0);
        let Some(name) = name else { return };
        let Some((anchor, cells)) = self.anchor.take_if(|(anchor, _)| name < anchor.windows) else {
            return;
        };
        match anchor.into_window(name) {
            Ok(window) => {
                self.outlet = Some(Outlet {
                    window,
                    // SAFETY: the window was zeroed for us alone, and its owner chose the number.
                    writer: unsafe { Writer::new(cells) },
                    name,
                    entry: Entry::default(),
                    staged_until: 0,
                    reserve: Reserve::default(),
                    distance: Distance::new(measures_distance),
                    consumed: 0,
                });
            }
            Err(error) => {
                let remedy = "raise the limit on memory (ulimit -v)";
                self.fault = Some(format!(
                    "its shared memory could not be mapped: {error}; {remedy}"
                ));
            }
        }
    }

    pub fn has_transfers(&self) -> bool {
        !self.incoming.is_empty() || !self.outgoing.is_empty()
    }
}

impl Outlet {
    /// The reader's position. Reading it is likely to miss the cache, which is worth timing.
    pub fn look(&mut self) -> u64 {
        let ring = &self.window.ring;
        ring.touch_page();
        self.consumed = self.distance.sample(|| ring.consumed());
        self.consumed
    }

    pub fn has_unread(&mut self) -> bool {
        self.consumed != self.writer.position() && self.look() != self.writer.position()
    }
}

impl Default for Absence {
    fn default() -> Self {
        Self {
            watch: None,
            // It may have had to hold its first record until we mapped it.
            rung_at: u64::MAX,
        }
    }
}
