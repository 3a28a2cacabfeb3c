//! The answer as one screen: the cause, the suspects, and then the others by state.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::analysis::{Cause, Finding};
use super::phrases::{self, clip, shorten};
use super::ranks::{Rank, RankSet};
use super::state::{Activity, Need, Party, RankState, Until};
use super::survey::{Absence, Seen, Survey};
use crate::diagnose::stack::{Call, Frame};

/// The longest answer, at any size of job.
pub const MOST_LINES: usize = 40;

/// This many suspects get a line each, with details.
const SUSPECTS_SHOWN: usize = 4;
/// Of a suspect's requests, and of its unmatched messages.
const DETAILS_SHOWN: usize = 2;

const LONGEST_FRAME: usize = 96;

/// A `Row` is one line of the table, and then one for each caller.
struct Row {
    ranks: String,
    what: String,
    frames: Vec<String>,
}

/// `frames` gives the places in the program that led to a call, innermost first.
pub fn text(
    survey: &Survey,
    finding: &Finding,
    frames: &mut dyn FnMut(&Call) -> Vec<Frame>,
) -> String {
    let mut known = HashMap::new();
    let mut site = |rank: Rank| {
        let call = survey.of(rank).steady().and_then(RankState::call);
        let lines = known.entry(call).or_insert_with(|| {
            let frames = call.map(&mut *frames).unwrap_or_default().into_iter();
            Vec::from_iter(frames.map(|frame| shorten(&frame.to_string(), LONGEST_FRAME)))
        });
        lines.clone()
    };
    let mut shown = match &finding.cause {
        Cause::NearMiss(miss) => vec![miss.receiver, miss.sender],
        Cause::Cycle(ranks) => ranks.clone(),
        _ => finding.suspects.iter().collect(),
    };
    shown.dedup();
    // Many suspects are better shown by state, with one as an example.
    shown.truncate(if shown.len() > SUSPECTS_SHOWN {
        1
    } else {
        SUSPECTS_SHOWN
    });
    // A sender that has gone on to where the others are needs no line of its own.
    if let Cause::NearMiss(miss) = &finding.cause
        && miss.sender != miss.receiver
        && survey
            .of(miss.sender)
            .state()
            .is_none_or(|state| state.wait().is_none_or(|wait| wait.collective().is_some()))
    {
        shown.pop();
    }
    let mut rows = Vec::<Row>::new();
    for &rank in &shown {
        let (seen, ranks) = (survey.of(rank), RankSet::from_iter([rank]));
        let first = first_need(seen, finding, rank);
        let peer = first.map(|need| phrases::party(need.peer));
        let what = describe(seen, first, &peer.unwrap_or_default());
        let mut frames = site(rank);
        // A stack that is shown already is not spelled out again, and the screen must hold all.
        let used: usize = rows.iter().map(Row::height).sum();
        if used > MOST_LINES / 3 || rows.iter().any(|row| row.frames == frames) {
            frames.truncate(1);
        }
        rows.push(Row::new(&ranks, what, frames));
        let details = details(survey, finding, rank, first).into_iter();
        let stray = stray(survey, finding, rank);
        rows.extend(details.chain(stray).map(Row::detail));
    }
    let others = survey.ranks().filter(|rank| !shown.contains(rank));
    let groups = group(survey, finding, others, &mut site);
    let remarks = phrases::remarks(survey, finding);
    // The headline, two blank lines, the count of the rest, and an unasked report's last line.
    let used: usize = rows.iter().map(Row::height).sum();
    let (mut room, mut left_out) = (MOST_LINES.saturating_sub(5 + remarks.len() + used), 0);
    for (count, row) in groups {
        match room.checked_sub(row.height()).filter(|_| left_out == 0) {
            Some(rest) => {
                room = rest;
                rows.push(row);
            }
            None => left_out += count,
        }
    }
    let mut text = format!("{}\n\n{}", phrases::headline(survey, finding), table(&rows));
    if left_out > 0 {
        text += &format!("  ... and {left_out} more ranks; tagmq why --json lists them all\n");
    }
    if !remarks.is_empty() {
        text += &format!("\n{}\n", remarks.join("\n"));
    }
    text
}

impl Row {
    fn new(ranks: &RankSet, what: String, frames: Vec<String>) -> Self {
        let ranks = ranks.to_string();
        Self {
            ranks,
            what,
            frames,
        }
    }

    fn detail(what: String) -> Self {
        let (ranks, frames) = Default::default();
        Self {
            ranks,
            what,
            frames,
        }
    }

    fn height(&self) -> usize {
        self.frames.len().max(1)
    }
}

fn table(rows: &[Row]) -> String {
    let first = rows.iter().map(|row| row.ranks.len()).max().unwrap_or(0);
    let located = rows.iter().filter(|row| !row.frames.is_empty());
    let second = located
        .map(|row| row.what.chars().count())
        .max()
        .unwrap_or(0);
    let mut text = String::new();
    for Row {
        ranks,
        what,
        frames,
    } in rows
    {
        let site = frames.first().map_or("", String::as_str);
        text += format!("  {ranks:first$}  {what:second$}  {site}").trim_end();
        text += "\n";
        for caller in frames.iter().skip(1) {
            text += &format!("  {:first$}  {:>second$}  {caller}\n", "", "called from");
        }
    }
    text
}

/// Ranks that have one stack, and differ only in their peers, share a row. Each row comes with
/// its number of ranks.
fn group(
    survey: &Survey,
    finding: &Finding,
    ranks: impl Iterator<Item = Rank>,
    site: &mut impl FnMut(Rank) -> Vec<String>,
) -> Vec<(usize, Row)> {
    let mut groups: HashMap<_, Vec<Rank>> = HashMap::new();
    let need = |rank| first_need(survey.of(rank), finding, rank);
    for rank in ranks {
        let is_named = need(rank).map(|need| matches!(need.peer, Party::Rank(_)));
        let key = (
            describe(survey.of(rank), need(rank), ""),
            site(rank),
            is_named,
        );
        groups.entry(key).or_default().push(rank);
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, ranks)| {
        let is_suspect = ranks.iter().any(|&rank| finding.suspects.contains(rank));
        let is_absent = survey.of(ranks[0]).state().is_none();
        (!is_absent, !is_suspect, Reverse(ranks.len()), ranks[0])
    });
    let rows = groups.into_iter().map(|((_, site, _), ranks)| {
        let first = need(ranks[0]);
        let peers = ranks.iter().filter_map(|&rank| match need(rank)?.peer {
            Party::Rank(peer) => Some(peer),
            _ => None,
        });
        let peers = match RankSet::from_iter(peers) {
            peers if peers.len() > 1 => peers.to_string(),
            _ => first
                .map(|need| phrases::party(need.peer))
                .unwrap_or_default(),
        };
        let what = describe(survey.of(ranks[0]), first, &peers);
        (
            ranks.len(),
            Row::new(&RankSet::from_iter(ranks), what, site),
        )
    });
    rows.collect()
}

/// The need that says most about the cause.
fn first_need<'a>(seen: &'a Seen, finding: &Finding, rank: Rank) -> Option<&'a Need> {
    let needs = seen.steady()?.needs().iter();
    needs.min_by_key(|need| {
        let names = |ranks: &RankSet| matches!(need.peer, Party::Rank(r) if ranks.contains(r));
        let is_missed = matches!(&finding.cause,
            Cause::NearMiss(miss) if miss.receiver == rank && miss.need == **need);
        Reverse((is_missed, names(&finding.suspects), names(&finding.stuck)))
    })
}

fn describe(seen: &Seen, first: Option<&Need>, peer: &str) -> String {
    let Some((state, call)) = seen.steady().map(|state| (state, phrases::call(state))) else {
        return match seen {
            Seen::Absent {
                absence: Absence::Silent,
                ..
            } => "not answering: stopped, dead, or outside MPI with helper=0".into(),
            Seen::Absent {
                absence: Absence::CutOff(cause),
                ..
            } => format!("cut off, and may still be running: {}", shorten(cause, 200)),
            _ => phrases::place(seen),
        };
    };
    let Some(wait) = state.wait() else {
        return phrases::place(seen).trim_start_matches("in ").into();
    };
    let call = match state.activity {
        Activity::Polling(_) => format!("polling in {call}"),
        _ => call.into(),
    };
    match (wait.collective(), first) {
        (Some(context), _) if !phrases::is_wait_call(state) => {
            format!("{call} on {}", phrases::comm(state, context))
        }
        (_, Some(need)) => format!("{call} {}", phrases::need(state, need, peer)),
        (_, None) => call,
    }
}

fn details(survey: &Survey, finding: &Finding, rank: Rank, first: Option<&Need>) -> Vec<String> {
    let seen = survey.of(rank);
    let mut lines = Vec::new();
    if let Some(state) = seen.steady() {
        lines.extend(other_needs(state, first));
        lines.extend(unmatched(state, finding, first));
    }
    let is_gone = matches!(seen, Seen::Absent { absence, .. } if *absence != Absence::Silent);
    if is_gone || !seen.is_waiting() && !seen.is_finalizing() {
        let host = clip(seen.host());
        lines.push(match seen.pid().filter(|_| !is_gone) {
            Some(pid) => {
                format!("pid {pid} on {host}; to see where it is, run there: gdb -p {pid}")
            }
            None => format!("on {host}"),
        });
    }
    lines
}

/// A rank that has finalized without sending what is awaited may have sent it to another.
fn stray(survey: &Survey, finding: &Finding, sender: Rank) -> Option<String> {
    let Cause::Finalized { waiters } = &finding.cause else {
        return None;
    };
    let mut others = survey.ranks().filter(|&rank| !waiters.contains(rank));
    others.find_map(|rank| {
        let mut messages = survey.of(rank).state()?.unmatched.iter();
        let message = messages.find(|m| m.from == Party::Rank(sender) && m.tag >= 0)?;
        let (bytes, tag) = (message.bytes, message.tag);
        Some(format!(
            "it sent {bytes} bytes, tag {tag}, to rank {rank}, where they are unmatched"
        ))
    })
}

fn other_needs(state: &RankState, first: Option<&Need>) -> Vec<String> {
    let Some(wait) = state.wait().filter(|wait| wait.collective().is_none()) else {
        return Vec::new();
    };
    let word = if wait.until == Until::All {
        "and"
    } else {
        "or"
    };
    let others = wait.needs.iter();
    let others = others.filter(|need| !first.is_some_and(|first| std::ptr::eq(first, *need)));
    let mut lines = Vec::from_iter(others.take(DETAILS_SHOWN).map(|need| {
        let need = phrases::need(state, need, &phrases::party(need.peer));
        format!("{word} {need}")
    }));
    let more = wait.needs_total.saturating_sub(1 + lines.len());
    if let Some(last) = lines.last_mut().filter(|_| more > 0) {
        *last += &format!(", {word} {more} more");
    }
    lines
}

fn unmatched(state: &RankState, finding: &Finding, first: Option<&Need>) -> Vec<String> {
    let mut messages = Vec::from_iter(state.unmatched.iter().filter(|message| message.tag >= 0));
    let of_collectives = state.unmatched.len() - messages.len();
    messages.dedup();
    if let Cause::NearMiss(miss) = &finding.cause {
        messages.sort_by_key(|message| **message != miss.message);
    }
    let mut lines = Vec::from_iter(messages.into_iter().take(DETAILS_SHOWN).map(|message| {
        format!(
            "unmatched there: {}",
            phrases::message(state, message, first)
        )
    }));
    let more = state
        .unmatched_total
        .saturating_sub(of_collectives + lines.len());
    if let Some(last) = lines.last_mut().filter(|_| more > 0) {
        *last += &format!(", and {more} more");
    }
    lines
}
