//! The words for a cause, a rank and a message.

use super::analysis::{Cause, Finding, Verdict};
use super::near_miss::{Field, NearMiss};
use super::ranks::{Rank, RankSet};
use super::state::{Action, Activity, Hold, Message, Need, Party, RankState};
use super::survey::{Absence, Seen, Survey};
use super::wrong_root::WrongRoot;

/// A longer cycle is not spelled out.
const CYCLE_SHOWN: usize = 4;

/// The first line of an answer.
pub fn headline(survey: &Survey, finding: &Finding) -> String {
    let Finding { suspects, .. } = finding;
    let (is, waits) = (verb(suspects, "is", "are"), verb(suspects, "waits", "wait"));
    let cause = match &finding.cause {
        Cause::NearMiss(miss) => near_miss(survey, miss),
        Cause::WrongRoot(wrong) => wrong_root(wrong),
        Cause::Collective { inside, outside } => {
            let (here, there) = (whereabouts(survey, inside), whereabouts(survey, outside));
            let (odd, others, rest) = match suspects == inside {
                true => (here, outside, there),
                false => (there, inside, here),
            };
            let are = verb(others, "is", "are");
            format!("{suspects} {is} {odd}, but {others} {are} {rest}")
        }
        Cause::Finalized { waiters } | Cause::Late { waiters } => {
            let (wait, place) = (
                verb(waiters, "waits", "wait"),
                whereabouts(survey, suspects),
            );
            format!("{waiters} {wait} for {suspects}, which {is} {place}")
        }
        Cause::Cycle(ranks) => cycle(ranks, suspects),
        Cause::Elsewhere => {
            format!("{suspects} {waits} for a transfer, a file, a window or another job")
        }
        Cause::Nothing if suspects.is_empty() => "no rank is waiting for another".into(),
        Cause::Nothing => format!("{suspects} {is} {}", whereabouts(survey, suspects)),
    };
    let verdict = match (finding.verdict, &finding.cause) {
        (Verdict::Deadlock, _) => "Deadlock",
        (Verdict::Running, _) => "Running",
        (_, Cause::Late { .. } | Cause::Elsewhere) => "Waiting",
        _ => "Waiting, and probably stuck",
    };
    format!("{verdict}: {cause}.")
}

/// What the user may not know about this kind of cause.
pub fn remarks(survey: &Survey, finding: &Finding) -> Vec<&'static str> {
    let suspects = || finding.suspects.iter().filter_map(|r| survey.of(r).state());
    let is_cycle = matches!(finding.cause, Cause::Cycle(_));
    let sends = |state: &RankState, wanted| {
        let mut needs = state.needs().iter().filter(|need| !need.is_collective());
        needs.any(|need| matches!(need.action, Action::Send { hold, .. } if hold == wanted))
    };
    let is_synchronous = |state: &RankState| state.call_name() == Some("MPI_Ssend");
    let buffers = |state: &RankState| sends(state, Hold::Protocol) && !is_synchronous(state);
    let collective = |state: &RankState| {
        let context = state.wait().and_then(|wait| wait.collective());
        (context, state.call_name().map(String::from))
    };
    let first = suspects().next().map(collective).filter(|c| c.0.is_some());
    let stuck = || finding.stuck.iter().filter_map(|r| survey.of(r).state());
    let is_unproved = finding.verdict == Verdict::Waiting;
    let has_active_threads = is_unproved && stuck().any(|s| s.has_active_threads);
    let polls = |state: &RankState| matches!(state.activity, Activity::Polling(_));
    let has_exited = |state: &RankState| state.call().is_some_and(|call| call.is_after_script);
    let remarks = [
        (
            stuck().any(has_exited),
            "Python calls MPI_Finalize when a script ends, even by an exception: look for a traceback.",
        ),
        (
            finding.verdict == Verdict::Deadlock && stuck().any(|s| s.is_strict && buffers(s)),
            "With strict=1 a send waits for its receive, as MPI allows any send to.",
        ),
        (
            is_cycle && suspects().any(buffers),
            "A send need not be buffered: post the receive first, or use MPI_Sendrecv.",
        ),
        (
            stuck().any(|state| sends(state, Hold::Limit)),
            "The receiver holds all that unexpected_limit allows: receive sooner, or raise it.",
        ),
        (
            is_cycle && suspects().all(|state| Some(collective(state)) == first),
            "They are in the same collective: check that its root and counts agree.",
        ),
        (
            has_active_threads,
            "There is no proof, as another thread could still send under MPI_THREAD_MULTIPLE.",
        ),
        (
            matches!(finding.cause, Cause::Late { .. }) && suspects().next().is_some(),
            "If the job is only slow, tagmq report shows where its time goes.",
        ),
        (
            is_unproved && !has_active_threads && stuck().any(polls),
            "There is no proof while a rank polls, as it could still go on.",
        ),
    ];
    let apt = remarks.into_iter().filter(|(is_apt, _)| *is_apt);
    apt.map(|(_, remark)| remark).collect()
}

fn verb(ranks: &RankSet, one: &'static str, many: &'static str) -> &'static str {
    if ranks.len() == 1 { one } else { many }
}

fn near_miss(survey: &Survey, miss: &NearMiss) -> String {
    let NearMiss {
        sender, receiver, ..
    } = miss;
    let state = survey.of(*receiver).state();
    let on = |context| state.map(|s| comm(s, context)).unwrap_or_default();
    let (sent, wanted) = match miss.field {
        Field::Tag => (
            format!("tag {}", miss.message.tag),
            format!("for {}", tag(miss.need.tag)),
        ),
        Field::Communicator => (
            format!("on {}", on(miss.message.context)),
            format!("on {}", on(miss.need.context)),
        ),
        Field::Source => (
            format!("to rank {receiver}"),
            match miss.need.peer {
                Party::Rank(rank) => format!("for rank {rank}"),
                other => format!("for {}", party(other)),
            },
        ),
    };
    format!("rank {sender} sent {sent}, but rank {receiver} waits {wanted}")
}

fn wrong_root(
    WrongRoot {
        call,
        comm,
        odd,
        usual,
    }: &WrongRoot,
) -> String {
    let names = |(root, ranks): &(u32, RankSet)| {
        format!("{ranks} {} root {root}", verb(ranks, "names", "name"))
    };
    format!(
        "{} in {} on {}, but {}",
        names(odd),
        clip(call),
        clip(comm),
        names(usual)
    )
}

fn cycle(ranks: &[Rank], all: &RankSet) -> String {
    match ranks {
        [rank] => format!("rank {rank} waits for itself"),
        [one, other] => format!("ranks {one} and {other} wait for each other"),
        [first, rest @ ..] if ranks.len() <= CYCLE_SHOWN => {
            let chain = rest.iter().map(|rank| format!("{rank}, which waits for "));
            format!("rank {first} waits for {}{first}", String::from_iter(chain))
        }
        _ => format!("{all} wait for each other in a cycle"),
    }
}

/// Fits after "rank 3 is".
fn whereabouts(survey: &Survey, ranks: &RankSet) -> String {
    let mut places = ranks.iter().map(|rank| place(survey.of(rank)));
    let first = places.next().unwrap_or_default();
    match places.all(|place| place == first) {
        true => first,
        false => "elsewhere".into(),
    }
}

pub fn place(seen: &Seen) -> String {
    let state = match seen {
        Seen::Steady(state) => state,
        Seen::Changing(_) => return "running".into(),
        Seen::Absent { absence, .. } => {
            return match absence {
                Absence::Silent => "not answering".into(),
                Absence::Dead => "dead".into(),
                Absence::CutOff(_) => "cut off".into(),
                Absence::Closed => "past MPI_Finalize".into(),
            };
        }
    };
    match (&state.activity, state.wait().and_then(|w| w.collective())) {
        (Activity::Outside, _) => "outside MPI".into(),
        (_, Some(context)) if is_wait_call(state) => {
            format!("in a nonblocking collective on {}", comm(state, context))
        }
        (_, Some(context)) => format!("in {} on {}", call(state), comm(state, context)),
        (Activity::Polling(_), _) => format!("polling in {}", call(state)),
        _ => format!("in {}", call(state)),
    }
}

/// Whether its call takes requests, and so does not tell what they are.
pub fn is_wait_call(state: &RankState) -> bool {
    ["MPI_Wait", "MPI_Test"]
        .iter()
        .any(|start| call(state).starts_with(start))
}

pub fn call(state: &RankState) -> &str {
    state.call_name().unwrap_or("an MPI call")
}

pub fn comm(state: &RankState, context: u32) -> String {
    let comm = state.comm(context);
    comm.map_or_else(
        || format!("communicator {context}"),
        |comm| clip(&comm.name),
    )
}

/// Text that came from the program or its host: one line, of a length that fits, with nothing
/// that a terminal would obey.
pub fn clip(text: &str) -> String {
    shorten(text, 64)
}

/// The middle is left out, as paths, commands and C++ names differ most at their ends.
pub fn shorten(text: &str, longest: usize) -> String {
    let mut safe = Vec::from_iter(text.chars().map(|c| if c.is_control() { '?' } else { c }));
    if safe.len() > longest {
        let (head, tail) = (longest / 3, longest - longest / 3 - 3);
        safe.splice(head..safe.len() - tail, "...".chars());
    }
    String::from_iter(safe)
}

fn tag(tag: Option<i32>) -> String {
    tag.map_or_else(|| "any tag".into(), |tag| format!("tag {tag}"))
}

pub fn party(party: Party) -> String {
    match party {
        Party::Rank(rank) => rank.to_string(),
        Party::AnyMember => "any rank".into(),
        Party::Outsider => "another job".into(),
    }
}

/// Fits after a call's name.
pub fn need(state: &RankState, need: &Need, peer: &str) -> String {
    let (tag, comm) = (tag(need.tag), comm(state, need.context));
    match need.action {
        Action::Foreign => "for something other than a message".into(),
        _ if need.is_collective() => format!("for a collective on {comm}"),
        Action::Send { bytes, .. } => format!("to {peer}, {tag}, {bytes} bytes, on {comm}"),
        Action::Transfer { bytes } => format!("moving {bytes} bytes with {peer}, {tag}, on {comm}"),
        Action::Receive | Action::Collective => format!("from {peer}, {tag}, on {comm}"),
    }
}

/// The communicator is named unless it is that of `beside`.
pub fn message(state: &RankState, message: &Message, beside: Option<&Need>) -> String {
    let Message { bytes, tag, .. } = message;
    let text = format!("{bytes} bytes from {}, tag {tag}", party(message.from));
    match beside.is_some_and(|need| need.context == message.context) {
        true => text,
        false => format!("{text}, on {}", comm(state, message.context)),
    }
}
