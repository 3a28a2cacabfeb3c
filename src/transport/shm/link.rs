//! What we hold for one local peer: its mappings, and our ends of the two rings.

use std::ptr::NonNull;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::absence::Absence;
use super::bounce::LinkBounces;
use super::distance::Distance;
use super::layout::{Head, PeerMailbox, View};
use super::process::Process;
use super::ring::{Body, Reader, Writer};
use super::segment::{MailboxArea, MappedMailbox, Segment};
use super::staging::{Reserve, StagingTurn};
use crate::engine::PeerId;
use crate::sys::copy::prefetch;
use crate::transport::WorkerId;

/// A local peer's number within this transport. It is used again once its departure is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkId(u16);

/// The connection to one local peer.
pub struct LocalLink {
    pub peer: PeerId,
    pub segment: Segment,
    /// `None` until the peer has given us a mailbox and we have something to send.
    pub send_end: Option<SendEnd>,
    /// Leads to that mailbox.
    area: Option<MailboxArea>,
    /// Its mailbox in our segment.
    pub mailbox: MappedMailbox,
    /// `None` while it is among those that every poll reads.
    pub receive_end: Option<ReceiveEnd>,
    pub bounces: LinkBounces,
    pub process: Process,
    pub absence: Absence,
    /// How much we had read from it when we last woke it.
    woken_at: u64,
    /// Whether it has ended and all its records have been read.
    pub is_drained: bool,
    /// Why we have had to give it up while it lives.
    pub fault: Option<String>,
}

/// The sending end of our mailbox in the peer's segment.
pub struct SendEnd {
    pub mailbox: MappedMailbox,
    pub writer: Writer,
    /// The peer's number for us.
    name: usize,
    pub turn: StagingTurn,
    /// The ring's position just after our last staged record.
    pub staged_until: u64,
    pub reserve: Reserve,
    pub distance: Distance,
    /// The reader's position when we last looked.
    consumed: u64,
}

/// The receiving end of the peer's mailbox. It points into its link's mappings, so that a poll need
/// not look the link up, and must not be used once that link has been dropped.
pub struct ReceiveEnd {
    mailbox: NonNull<PeerMailbox>,
    pub reader: Reader,
    sender: NonNull<Head>,
    pub staging: View,
    pub peer: PeerId,
    pub link: usize,
    /// The reader's position when the ring was last promoted, demoted or found busy.
    pub mark: u64,
    pub idle_rounds: u32,
}

impl LinkId {
    /// Leads nowhere.
    pub const GONE: Self = Self(u16::MAX);

    pub(super) fn new(index: usize) -> Self {
        Self(index as u16)
    }

    #[inline(always)]
    pub(super) fn index(self) -> usize {
        self.0.into()
    }
}

impl LocalLink {
    /// # Safety
    /// `mailbox` must be zeroed and have no other reader, and the peer must use `cells` of its ring.
    pub unsafe fn new(
        id: usize,
        peer: PeerId,
        (segment, area): (Segment, MailboxArea),
        mailbox: MappedMailbox,
        cells: usize,
        process: Process,
    ) -> Self {
        let receive_end = ReceiveEnd {
            mailbox: (&*mailbox).into(),
            // SAFETY: the caller's promise is the same.
            reader: unsafe { Reader::new(cells) },
            sender: segment.head().into(),
            staging: segment.staging(),
            peer,
            link: id,
            mark: 0,
            idle_rounds: 0,
        };
        Self {
            peer,
            segment,
            send_end: None,
            area: Some(area),
            mailbox,
            receive_end: Some(receive_end),
            bounces: LinkBounces::default(),
            process,
            absence: Absence::default(),
            // It may have had to hold its first record until we mapped it.
            woken_at: u64::MAX,
            is_drained: false,
            fault: None,
        }
    }

    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.segment.head().liveness.has_ended()
    }

    pub fn is_lost(&self) -> bool {
        self.has_ended() || self.fault.is_some()
    }

    /// Opens the sending end if the peer has mapped us. We send only after that, so that nothing
    /// we have sent can be lost by our exit.
    pub fn find_mailbox(&mut self, us: WorkerId, measures_distance: bool) {
        let theirs = self.segment.head();
        let mut known = (theirs.known.iter()).take(theirs.links.load(Ordering::Acquire) as usize);
        let Some(name) = known.position(|known| known.load(Ordering::Acquire) == us.0) else {
            return;
        };
        let Some(area) = self.area.take_if(|area| name < area.mailboxes) else {
            return;
        };
        let cells = area.cells;
        match area.into_mailbox(name) {
            Ok(mailbox) => {
                self.send_end = Some(SendEnd {
                    mailbox,
                    // SAFETY: the mailbox was zeroed for us alone, and its owner chose the number.
                    writer: unsafe { Writer::new(cells) },
                    name,
                    turn: StagingTurn::default(),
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

    /// Whether a turn of the peer's could move a record that we wait for. A send that it has seen
    /// and not matched is no such thing, so a rank that computes is then left alone.
    pub fn holds_us_up(&mut self, depends_on: impl Fn(PeerId) -> bool) -> bool {
        let has_backlog = self.segment.head().presence.has_backlog();
        // Its backlog may be for us, and may lack only the room or credit that we have given.
        (has_backlog && self.mailbox.ring.consumed() != self.woken_at)
            || ((has_backlog || depends_on(self.peer))
                && (self.send_end.as_mut()).is_some_and(|end| !end.has_read(end.writer.position())))
    }

    /// Wakes the peer if it has not polled for `patience`. Returns when to call again.
    pub fn wake_if_away(&mut self, now: Instant, patience: Duration) -> Duration {
        let theirs = &self.segment.head().presence;
        let (is_due, wait) = self.absence.extend(now, theirs.heartbeat(), patience);
        if is_due {
            match theirs.is_engaged() {
                true => theirs.waiters.ring(),
                false => theirs.wake(),
            }
            self.woken_at = self.mailbox.ring.consumed();
        }
        wait
    }
}

impl SendEnd {
    /// The reader's position. Reading it is likely to miss the cache, which is worth timing.
    pub fn look(&mut self) -> u64 {
        let ring = &self.mailbox.ring;
        ring.touch_page();
        self.consumed = self.distance.sample(|| ring.consumed());
        self.consumed
    }

    /// Whether the peer has read every record before this position.
    pub fn has_read(&mut self, position: u64) -> bool {
        position <= self.consumed || position <= self.look()
    }

    /// Whether every poll of the peer's reads this ring.
    #[inline(always)]
    pub fn is_polled(&self) -> bool {
        self.mailbox.is_polled.load(Ordering::Relaxed) != 0
    }

    /// Writes a record, for which there must be room, and makes sure that its reader will see it.
    #[inline(always)]
    pub fn publish(&mut self, theirs: &Head, fill: impl FnOnce(&mut Body) -> u64) {
        self.writer.write(&self.mailbox.ring, fill);
        // A stop between these loads and the store must not leave the record unannounced.
        crate::sys::sync::primitives::light_fence();
        if !self.is_polled() {
            theirs.attention.raise(self.name);
        }
        theirs.presence.waiters.ring_unfenced();
        prefetch::to_write(self.writer.ahead(&self.mailbox.ring));
    }
}

impl ReceiveEnd {
    #[inline(always)]
    pub fn mailbox<'a>(&self) -> &'a PeerMailbox {
        // SAFETY: its link keeps it mapped, and outlives this end and every call on that.
        unsafe { self.mailbox.as_ref() }
    }

    #[inline(always)]
    pub fn sender<'a>(&self) -> &'a Head {
        // SAFETY: as above.
        unsafe { self.sender.as_ref() }
    }

    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.reader.is_ready(&self.mailbox().ring)
    }
}
