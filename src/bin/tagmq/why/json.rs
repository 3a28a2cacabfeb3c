//! The answer as one JSON object.

use serde::Serialize;
use tagmq::internals::stack::{Call, Frame};
use tagmq::internals::why::{
    Absence, Activity, Finding, Rank, RankState, Seen, Survey, Verdict, headline,
};

#[derive(Serialize)]
struct Answer<'a> {
    verdict: &'static str,
    summary: String,
    suspects: Vec<Rank>,
    ranks: Vec<Entry<'a>>,
}

#[derive(Serialize)]
struct Entry<'a> {
    rank: Rank,
    host: &'a str,
    pid: Option<u32>,
    state: &'static str,
    call: Option<&'a str>,
    location: Option<String>,
    stack: Vec<Frame>,
    waits_for: Vec<Rank>,
}

/// `frames` gives the places in the program that led to a call, innermost first.
pub fn json(
    survey: &Survey,
    finding: &Finding,
    frames: &mut dyn FnMut(&Call) -> Vec<Frame>,
) -> String {
    let unfinished = survey.those(|seen| !seen.is_finalizing());
    let ranks = survey.ranks().map(|rank| {
        let seen = survey.of(rank);
        let waits_for = match seen.steady() {
            None => Vec::new(),
            Some(_) if seen.is_finalizing() => unfinished.iter().collect(),
            Some(_) => {
                let peers = survey.awaited_by(rank, |_| true);
                let others = peers.iter().filter(|&r| r != rank || peers.len() == 1);
                others.collect()
            }
        };
        let call = seen.steady().and_then(RankState::call);
        let stack = call.map(&mut *frames).unwrap_or_default();
        Entry {
            rank,
            host: seen.host(),
            pid: seen.pid(),
            state: state(seen),
            call: seen.steady().and_then(RankState::call_name),
            location: stack.first().map(Frame::place),
            stack,
            waits_for,
        }
    });
    let answer = Answer {
        verdict: match finding.verdict {
            Verdict::Deadlock => "deadlock",
            Verdict::Waiting => "waiting",
            Verdict::Running => "running",
        },
        summary: headline(survey, finding),
        suspects: finding.suspects.iter().collect(),
        ranks: ranks.collect(),
    };
    serde_json::to_string(&answer).unwrap_or_default()
}

fn state(seen: &Seen) -> &'static str {
    match seen {
        Seen::Steady(state) => match state.activity {
            Activity::Outside => "outside",
            Activity::Polling(_) => "polling",
            Activity::Blocked(_) => "blocked",
            Activity::Finalizing(_) => "finalizing",
        },
        Seen::Changing(_) => "running",
        Seen::Absent { absence, .. } => match absence {
            Absence::Silent => "silent",
            Absence::Dead => "dead",
            Absence::CutOff(_) => "cut_off",
            Absence::Closed => "finalized",
        },
    }
}
