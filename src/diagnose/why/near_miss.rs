//! Unmatched messages that differ from a waiting receive in just one field.

use super::ranks::Rank;
use super::state::{Action, Message, Need, Party, RankState};

/// A `Field` is the part of a message that differs, in order of how surely that shows a bug. A
/// message from another source is often only early.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Field {
    Tag,
    Communicator,
    Source,
}

/// A `NearMiss` pairs a waiting receive with a message that almost matches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NearMiss {
    pub sender: Rank,
    pub receiver: Rank,
    pub field: Field,
    pub need: Need,
    pub message: Message,
}

/// A collective's message is no near miss for the program's receive, nor the reverse.
fn difference(need: &Need, message: &Message) -> Option<Field> {
    if need.action != Action::Receive || need.is_collective() || message.tag < 0 {
        return None;
    }
    match (
        need.tag.is_some_and(|tag| tag != message.tag),
        need.context != message.context,
        need.peer != Party::AnyMember && need.peer != message.from,
    ) {
        (true, false, false) => Some(Field::Tag),
        (false, true, false) => Some(Field::Communicator),
        (false, false, true) => Some(Field::Source),
        _ => None,
    }
}

/// The best few, each as its field and the places of the need and the message.
pub fn best_of(needs: &[Need], messages: &[Message], count: usize) -> Vec<(Field, usize, usize)> {
    let mut found = Vec::from_iter(messages.iter().enumerate().filter_map(|(at, message)| {
        let needs = needs.iter().enumerate();
        let misses =
            needs.filter_map(|(place, need)| Some((difference(need, message)?, place, at)));
        misses.min()
    }));
    found.sort_unstable();
    found.truncate(count);
    found
}

/// The likeliest at one rank.
pub fn find(receiver: Rank, state: &RankState) -> Option<NearMiss> {
    let found = best_of(state.needs(), &state.unmatched, usize::MAX);
    let mut misses = found.into_iter().filter_map(|(field, need, message)| {
        let (need, message) = (state.needs()[need], state.unmatched[message]);
        let Party::Rank(sender) = message.from else {
            return None;
        };
        Some(NearMiss {
            sender,
            receiver,
            field,
            need,
            message,
        })
    });
    let best = misses.next()?;
    // Where several ranks have sent what is awaited from another, that one has failed to.
    let is_gather = best.field == Field::Source && misses.any(|miss| miss.sender != best.sender);
    (!is_gather).then_some(best)
}
