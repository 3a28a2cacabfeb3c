//! A mistake that has been found, and its words.

use super::catalog::{Amount, Catalog, Id};
use super::signature::Difference;
use crate::diagnose::stack::{Frame, Sources};
use crate::engine::PeerId;

/// A finding is a rule that was broken, with the one or two calls that broke it.
#[derive(Clone, Debug)]
pub struct Finding {
    pub rule: Rule,
    pub sides: Vec<Side>,
}

/// A rule names a kind of mistake. Where there is a sender, its side comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    Types(Difference),
    /// With the message's length.
    TooShort(u64),
    ReadyTooSoon,
    /// The second side is the call that completed the send.
    BufferChanged,
    /// The first side is the one that was pending.
    Overlap,
    NeverCompleted,
    StillPosted,
    NeverReceived,
    OtherCall,
    OtherRoot,
    OtherOperation,
    OtherType(Difference),
    OtherLength,
    OtherCounts,
}

/// A side is one rank's call.
#[derive(Clone, Debug)]
pub struct Side {
    pub rank: PeerId,
    pub call: Id,
    pub amount: Option<Amount>,
    pub context: u32,
    pub route: Route,
}

/// A route says where a call's data goes. `None` is a wildcard, or an argument that it lacks.
#[derive(Clone, Debug)]
pub enum Route {
    To(PeerId, i32),
    From(Option<PeerId>, Option<i32>),
    Collective {
        root: Option<u32>,
        operation: Option<String>,
    },
    ShareTo(PeerId),
    ShareFrom(PeerId),
    /// A wait or a test, which has no communicator either.
    Nowhere,
}

/// `Naming` gives the words by which the user knows ranks and communicators.
pub trait Naming {
    /// Such as `rank 3`.
    fn rank(&self, peer: PeerId) -> String;
    fn comm(&self, context: u32) -> String;
}

/// A `Wording` puts findings into words.
pub struct Wording<'a> {
    pub catalog: &'a Catalog,
    pub names: &'a dyn Naming,
    pub sources: &'a mut Sources,
}

impl Finding {
    /// The same for the same rule at the same places, in either order.
    pub(super) fn identity(&self, mut place: impl FnMut(Id) -> Id) -> Id {
        let count = if self.rule == Rule::BufferChanged {
            1
        } else {
            2
        };
        let mut places = Vec::from_iter(self.sides.iter().take(count).map(|it| place(it.call)));
        places.sort_unstable();
        // Whether a stray receive has met a message is often chance.
        let rule = match self.rule {
            Rule::StillPosted => Rule::NeverCompleted,
            rule => rule,
        };
        Id::of((std::mem::discriminant(&rule), places))
    }
}

impl Wording<'_> {
    /// One line of source is one place, by whichever calls it was reached.
    pub fn identity(&mut self, finding: &Finding) -> Id {
        finding.identity(|call| Id::of(self.frames(call).first()))
    }

    pub fn text(&mut self, finding: &Finding) -> String {
        let sides = finding.sides.iter();
        let rows = Vec::from_iter(sides.map(|it| (self.names.rank(it.rank), self.action(it))));
        let widths = rows.iter().map(|(rank, action)| (rank.len(), action.len()));
        let (ranks, actions) = widths.fold((0, 0), |(a, b), (c, d)| (a.max(c), b.max(d)));
        let mut text = format!("Mistake: {}.\n", self.headline(finding));
        for ((rank, action), side) in rows.iter().zip(&finding.sides) {
            let mut frames = self.frames(side.call).into_iter();
            let place = frames.next().unwrap_or_default();
            text += format!("  {rank:ranks$}  {action:actions$}  {place}").trim_end();
            for caller in frames {
                text += &format!("\n  {:ranks$}  {:>actions$}  {caller}", "", "called from");
            }
            text.push('\n');
        }
        text
    }

    fn frames(&mut self, call: Id) -> Vec<Frame> {
        (self.catalog.call(call)).map_or_else(Vec::new, |call| self.sources.frames(call))
    }

    fn headline(&self, Finding { rule, sides }: &Finding) -> String {
        let both = [&sides[0], &sides[sides.len() - 1]];
        let [one, other] = both.map(|side| self.names.rank(side.rank));
        let [call, other_call] = both.map(|side| self.function(side));
        let [len, other_len] = both.map(|side| side.amount.map_or(0, |it| it.len));
        let is_share = matches!(both[0].route, Route::ShareTo(_));
        let arguments = both.map(|side| match &side.route {
            Route::Collective { root, operation } => (
                root.unwrap_or_default(),
                operation.as_deref().unwrap_or_default(),
            ),
            _ => (0, ""),
        });
        let [(root, operation), (other_root, other_operation)] = arguments;
        match *rule {
            Rule::Types(at) => {
                let ([sent, taken], at) = self.elements(both, at);
                format!("{one} sends {sent}{at}, but {other} receives it as {taken}")
            }
            Rule::TooShort(len) => {
                format!("{other} has room for {other_len} bytes, but is sent {len}")
            }
            Rule::ReadyTooSoon => {
                format!("{one} makes a ready send before {other} has posted the receive")
            }
            Rule::BufferChanged => {
                format!("{one} changes the buffer of a send before completing its request")
            }
            Rule::Overlap => {
                format!("{one} has two operations pending on the same memory, and one writes to it")
            }
            Rule::NeverCompleted => {
                format!("{one} finalizes with a request that it has neither completed nor freed")
            }
            Rule::StillPosted => format!("{one} finalizes with a receive still posted"),
            Rule::NeverReceived => format!("{one} sends a message that is never received"),
            Rule::OtherCall => format!("{one} calls {call} where {other} calls {other_call}"),
            Rule::OtherRoot => {
                format!("{one} gives {call} root {root}, but {other} gives it root {other_root}")
            }
            Rule::OtherOperation => {
                format!("{one} gives {call} {operation}, but {other} gives it {other_operation}")
            }
            Rule::OtherType(at) => {
                let ([sent, taken], at) = self.elements(both, at);
                match is_share {
                    true => {
                        format!("{one} sends {sent}{at} in {call}, but {other} expects {taken}")
                    }
                    false => format!("{one} gives {call} {sent}{at}, but {other} gives it {taken}"),
                }
            }
            Rule::OtherLength if is_share => {
                format!("{one} sends {len} bytes in {call}, but {other} expects {other_len}")
            }
            Rule::OtherLength => {
                format!("{one} gives {call} {len} bytes, but {other} gives it {other_len}")
            }
            Rule::OtherCounts => format!("{one} and {other} give {call} different lists of counts"),
        }
    }

    /// The two that differ, each by the name that the program used if it has one, and where.
    fn elements(&self, sides: [&Side; 2], difference: Difference) -> ([String; 2], String) {
        let names = [0, 1].map(|side| {
            let amount = sides[side].amount;
            match amount.and_then(|it| self.catalog.datatype(it.datatype)) {
                Some(named) if named.is_predefined && difference.index == 0 => named.to_string(),
                _ => difference.elements[side].to_string(),
            }
        });
        match difference.index {
            0 => (names, String::new()),
            index => (names, format!(" as element {}", index + 1)),
        }
    }

    fn function(&self, side: &Side) -> &str {
        let name = self
            .catalog
            .call(side.call)
            .and_then(|it| it.name.as_deref());
        name.unwrap_or("an MPI call")
    }

    fn action(&self, side: &Side) -> String {
        let rank = |peer| self.names.rank(peer);
        let route = match &side.route {
            Route::Nowhere => return self.function(side).into(),
            Route::To(peer, tag) => format!(" to {}, tag {tag}", rank(*peer)),
            Route::From(peer, tag) => format!(
                " from {}, {}",
                peer.map_or("any rank".into(), rank),
                tag.map_or("any tag".into(), |tag| format!("tag {tag}"))
            ),
            Route::Collective { root, operation } => {
                let operation = operation.iter().map(|name| format!(", {name}"));
                (operation.chain(root.map(|root| format!(", root {root}")))).collect()
            }
            Route::ShareTo(peer) => format!(" to {}", rank(*peer)),
            Route::ShareFrom(peer) => format!(" from {}", rank(*peer)),
        };
        let amount = side.amount.and_then(|amount| {
            let datatype = self.catalog.datatype(amount.datatype)?;
            Some(format!(" of {} {datatype}", amount.count))
        });
        let (function, comm) = (self.function(side), self.names.comm(side.context));
        format!("{function}{}{route}, on {comm}", amount.unwrap_or_default())
    }
}
