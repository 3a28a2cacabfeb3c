//! What all the calls of one rank share.

use std::cell::{Cell, RefCell};

use super::board::Board;
use super::bounce_cells::{Pair, Partners};
use super::buffers::{Pool, Span};
use super::mail::{self, LOW_BITS, Mail};
use super::writer::Writer;

/// A writer that has found its board full may stay ahead for this many calls.
const CALLS_AFTER_MAIL: u64 = 64;

/// Traffic is what a process has put on its board and taken from others.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub posts_and_reads: u64,
    /// The payload of both.
    pub bytes: u64,
}

/// A process holds a rank's board and its scratch space.
#[derive(Default)]
pub struct Process {
    pub(super) writer: Option<Writer>,
    partners: Partners,
    pub(super) pool: RefCell<Pool>,
    /// Short posts no longer wait for posts that came before this, as their readers are far behind.
    pub(super) given_up: Cell<u64>,
    calls: Cell<u64>,
    /// Until this call, a post that is not on its board is likely to be in a message.
    mail_until: Cell<u64>,
    posts_and_reads: Cell<u64>,
    bytes: Cell<u64>,
    messages: Cell<u64>,
}

impl Process {
    /// Without a board, it must be alone on its host in every team.
    pub fn new(board: Option<Board>) -> Self {
        Self {
            writer: board.map(Writer::new),
            ..Self::default()
        }
    }

    #[inline(always)]
    pub fn board(&self) -> Option<&Board> {
        self.writer.as_ref().map(Writer::board)
    }

    #[cold]
    pub(super) fn pair_with(&self, partner: &Board) -> Option<Pair> {
        self.partners.pair(self.board()?, partner)
    }

    pub fn traffic(&self) -> Traffic {
        Traffic {
            posts_and_reads: self.posts_and_reads.get(),
            bytes: self.bytes.get(),
        }
    }

    /// Changes whenever a call starts, posts, reads, sends or receives.
    #[inline(always)]
    pub fn moves(&self) -> u64 {
        self.calls.get() + self.posts_and_reads.get() + self.messages.get()
    }

    /// Returns the number of calls so far.
    #[inline(always)]
    pub(super) fn count_call(&self) -> u64 {
        self.calls.update(|calls| calls + 1);
        self.calls.get()
    }

    #[inline(always)]
    pub(super) fn count_post_or_read(&self, len: usize) {
        self.posts_and_reads.update(|count| count + 1);
        self.bytes.update(|bytes| bytes + len as u64);
    }

    pub(super) fn note_post_by_mail(&self) {
        self.mail_until.set(self.calls.get() + CALLS_AFTER_MAIL);
    }

    #[inline(always)]
    pub(super) fn expects_posts_by_mail(&self) -> bool {
        self.calls.get() < self.mail_until.get()
    }

    #[inline(always)]
    pub(super) fn count_message(&self) {
        self.messages.update(|count| count + 1);
    }

    /// Withdraws the posts that a failed call may have left under a new team's name. Call it once
    /// every member has freed the last team of that name, and before any has used the new one.
    /// `board_of` gives the board of a member, by its `id`.
    pub fn withdraw_posts(&self, team: u64, board_of: &dyn Fn(u64) -> Option<Board>) {
        if let Some(writer) = &self.writer {
            writer.withdraw(team);
            self.partners.withdraw(team, board_of, writer.board());
        }
    }

    /// The same for the notices of its failure.
    pub fn discard_notices(team: u64, mail: &dyn Mail) {
        let tag = mail::notice_tag(team);
        while mail.probe(None, tag, !LOW_BITS).is_some() {
            // An empty message that has arrived is received at once.
            mail.test(mail.receive(None, tag, !LOW_BITS, Span::EMPTY));
        }
    }
}
