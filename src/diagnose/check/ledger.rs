//! What a rank knows of its peers' calls, and the judging of its own against them.

use std::collections::{HashMap, HashSet};

use super::catalog::{Catalog, Id};
use super::collectives::{Common, Entered, Pairing, Share};
use super::finding::{Finding, Route, Rule, Side};
use super::note::{Label, Note};
use crate::engine::PeerId;

/// A ledger takes a rank's calls and the notes that it gets, and gives notes and findings.
#[derive(Default)]
pub struct Ledger {
    pub catalog: Catalog,
    /// For the owner to send, in order, and to tell.
    pub outbox: Vec<(PeerId, Note)>,
    pub findings: Vec<Finding>,
    /// The definitions that each peer has been sent.
    defined: HashSet<(PeerId, Id)>,
    /// Of the messages not yet matched, by sender and number, each with its time of arrival.
    labels: HashMap<(PeerId, u64), (Label, u64)>,
    /// Counts the labels that have arrived.
    clock: u64,
    common: Pairing<Common>,
    shares: Pairing<Share>,
}

/// A `Match` is a message as its receive has met it.
#[derive(Clone, Copy, Debug)]
pub struct Match {
    pub from: PeerId,
    /// Its place among those from its sender.
    pub number: u64,
    pub tag: i32,
    pub len: u64,
}

impl Ledger {
    /// The time at which to say that a receive is posted.
    pub fn now(&self) -> u64 {
        self.clock
    }

    /// Describes the message that is about to leave with this number.
    pub fn label(&mut self, to: PeerId, number: u64, label: Label) {
        let ids = [label.call, label.amount.datatype];
        self.post(to, ids, Note::Label(number, label));
    }

    /// Takes those notes that describe a peer's calls, and returns any other.
    pub fn take(&mut self, from: PeerId, note: Note) -> Option<Note> {
        match note {
            Note::Define(id, definition) => self.catalog.define(id, *definition),
            Note::Label(number, label) => {
                self.labels.insert((from, number), (label, self.clock));
                self.clock += 1;
            }
            Note::Renumbered => self.labels.retain(|&(peer, _), _| peer != from),
            Note::Common(number, theirs) => {
                let pair = self.common.arrive(from, theirs.context, number, theirs);
                self.judge_common(from, pair);
            }
            Note::Share(number, theirs) => {
                let pair = self.shares.arrive(from, theirs.context, number, theirs);
                self.judge_share(from, pair);
            }
            other => return Some(other),
        }
        None
    }

    /// Judges the message of a receive that was posted at this time.
    pub fn matched(&mut self, receive: &Side, posted: u64, message: Match) {
        let label = self.labels.remove(&(message.from, message.number));
        let envelope = (receive.context, message.tag, message.len);
        let label = label.filter(|(it, _)| (it.context, it.tag, it.amount.len) == envelope);
        let Some(room) = receive.amount else { return };
        let sent = label.map(|(label, _)| label.amount);
        let types = sent.and_then(|sent| self.catalog.difference(sent, room));
        let is_early = label.is_some_and(|(label, arrived)| label.is_ready && arrived < posted);
        let too_short = (message.len > room.len).then_some(Rule::TooShort(message.len));
        let fit = types.map(Rule::Types).or(too_short);
        for rule in fit
            .into_iter()
            .chain(is_early.then_some(Rule::ReadyTooSoon))
        {
            let send = label.map(|(label, _)| sender(message.from, label));
            let sides = send.into_iter().chain([receive.clone()]).collect();
            self.findings.push(Finding { rule, sides });
        }
    }

    /// Finds the program's messages among those that are left, given as sender, context and tag.
    pub fn unreceived(&mut self, left: &HashSet<(PeerId, u32, i32)>) {
        for (&(from, _), &(label, _)) in &self.labels {
            if left.contains(&(from, label.context, label.tag)) {
                let (rule, sides) = (Rule::NeverReceived, vec![sender(from, label)]);
                self.findings.push(Finding { rule, sides });
            }
        }
    }

    pub fn enter(&mut self, entered: Entered) {
        let Entered { common, ring, .. } = entered;
        let (call, context) = (common.call, common.context);
        for (to, amount) in entered.sent {
            let note = Note::Share(self.shares.number(to, context), common.share(amount));
            self.post(to, [call, amount.datatype], note);
        }
        for (from, amount) in entered.expected {
            let pair = self.shares.expect(from, context, common.share(amount));
            self.judge_share(from, pair);
        }
        if let Some([before, after]) = ring {
            let note = Note::Common(self.common.number(after, context), common.clone());
            let datatype = common.amount.map_or(call, |it| it.datatype);
            self.post(after, [call, datatype], note);
            let pair = self.common.expect(before, context, common);
            self.judge_common(before, pair);
        }
    }

    fn judge_common(&mut self, from: PeerId, pair: Option<[Common; 2]>) {
        if let Some([theirs, ours]) = pair
            && let Some(rule) = theirs.fault(&ours, &mut self.catalog)
        {
            let sides = vec![theirs.side(from), ours.side(PeerId::SELF)];
            self.findings.push(Finding { rule, sides });
        }
    }

    fn judge_share(&mut self, from: PeerId, pair: Option<[Share; 2]>) {
        if let Some([theirs, ours]) = pair
            && let Some(rule) = theirs.fault(&ours, &mut self.catalog)
        {
            let sides = vec![
                theirs.side(from, Route::ShareTo(PeerId::SELF)),
                ours.side(PeerId::SELF, Route::ShareFrom(from)),
            ];
            self.findings.push(Finding { rule, sides });
        }
    }

    /// Sends a note, after the definitions that it needs.
    fn post(&mut self, to: PeerId, ids: [Id; 2], note: Note) {
        if to == PeerId::SELF {
            self.take(to, note);
            return;
        }
        for id in ids {
            if self.defined.insert((to, id))
                && let Some(definition) = self.catalog.get(id)
            {
                (self.outbox).push((to, Note::Define(id, definition.clone().into())));
            }
        }
        self.outbox.push((to, note));
    }
}

fn sender(rank: PeerId, label: Label) -> Side {
    Side {
        rank,
        call: label.call,
        amount: Some(label.amount),
        context: label.context,
        route: Route::To(PeerId::SELF, label.tag),
    }
}
