//! Asks every rank for its state, twice.
//!
//! Each rank is asked directly, so a stopped one hides no other. No second question leaves until
//! the first round is closed. A rank whose two answers agree was therefore in that state at the
//! moment between the rounds, and so were all such ranks at once.

use std::mem::discriminant;
use std::time::Duration;

use super::note::{Question, Round};
use super::ranks::Rank;
use super::state::{Activity, RankState};
use super::survey::{Seen, Survey};

/// With a silent rank, these three add up to the time that an answer takes.
const FIRST_PATIENCE: Duration = Duration::from_millis(2000);
const SECOND_PATIENCE: Duration = Duration::from_millis(1500);
/// Long enough for a polling rank to be seen polling, and for a running one to move.
const PAUSE: Duration = Duration::from_millis(400);

/// A `Gather` collects the answers of one survey.
pub struct Gather {
    question: Question,
    /// When the current round began.
    since: Duration,
    /// When the first round was closed.
    closed: Option<Duration>,
    replies: Vec<Replies>,
    /// How many ranks the current round waits for.
    missing: usize,
    /// Whether any rank has heard of a reported deadlock.
    pub is_told: bool,
    /// How long all that answered had stood still, by their second answers.
    pub stillness: Duration,
}

#[derive(Clone, Default)]
struct Replies {
    is_awaited: bool,
    has_first: bool,
    is_steady: bool,
    latest: Option<RankState>,
}

/// A `Step` says what a gather needs next.
pub enum Step {
    Wait,
    /// Put this to every rank that is not gone.
    Ask(Question),
    Done,
}

impl Gather {
    /// Returns the first question too. It will not wait for ranks that are gone.
    pub fn start(
        now: Duration,
        id: u32,
        is_for_report: bool,
        are_present: impl Iterator<Item = bool>,
    ) -> (Self, Question) {
        let replies = Vec::from_iter(are_present.map(|is_awaited| Replies {
            is_awaited,
            ..Replies::default()
        }));
        let question = Question {
            id,
            round: Round::First,
            is_for_report,
        };
        let gather = Self {
            question,
            since: now,
            closed: None,
            missing: replies.iter().filter(|rank| rank.is_awaited).count(),
            replies,
            is_told: false,
            stillness: Duration::MAX,
        };
        (gather, question)
    }

    pub fn id(&self) -> u32 {
        self.question.id
    }

    pub fn on_answer(&mut self, from: Rank, round: Round, state: RankState, stillness: Duration) {
        let replies = &mut self.replies[from as usize];
        match round {
            // A late first answer is news of the rank, but no part of a proof.
            Round::First if self.question.round == Round::Second => {
                replies.latest.get_or_insert(state);
                return;
            }
            Round::First => replies.has_first = true,
            Round::Second => {
                self.stillness = self.stillness.min(stillness);
                let first = replies.latest.as_ref().filter(|_| replies.has_first);
                replies.is_steady = first.is_some_and(|first| is_unchanged(first, &state));
            }
        }
        replies.latest = Some(state);
        self.missing -= usize::from(std::mem::take(&mut replies.is_awaited));
    }

    pub fn advance(&mut self, now: Duration) -> Step {
        let is_over = |patience| self.missing == 0 || now >= self.since + patience;
        match self.question.round {
            Round::First if is_over(FIRST_PATIENCE) => {
                if now < *self.closed.get_or_insert(now) + PAUSE {
                    return Step::Wait;
                }
                for replies in &mut self.replies {
                    replies.is_awaited = replies.has_first;
                }
                self.missing = self.replies.iter().filter(|rank| rank.is_awaited).count();
                (self.question.round, self.since) = (Round::Second, now);
                Step::Ask(self.question)
            }
            Round::Second if is_over(SECOND_PATIENCE) => Step::Done,
            _ => Step::Wait,
        }
    }

    pub fn finish(self, absent: impl Fn(Rank) -> Seen) -> Survey {
        let seen = (0..)
            .zip(self.replies)
            .map(|(rank, replies)| match replies.latest {
                Some(state) if replies.is_steady => Seen::Steady(state),
                Some(state) => Seen::Changing(state),
                None => absent(rank),
            });
        Survey(seen.collect())
    }
}

fn is_unchanged(first: &RankState, second: &RankState) -> bool {
    let is_same_kind = match (&first.activity, &second.activity) {
        // Only the first question makes a rank look at its stack, and so learn that it polls, or
        // that the loop is Open MPI's own. To enter a blocking call would have changed the stamp.
        (Activity::Outside, Activity::Polling(_)) | (Activity::Polling(_), Activity::Outside) => {
            true
        }
        (Activity::Polling(_), Activity::Blocked(_)) => true,
        (first, second) => discriminant(first) == discriminant(second),
    };
    (is_same_kind && first.stamp == second.stamp)
        && (first.activity == Activity::Outside || first.links == second.links)
        && (second.is_moving || !first.is_moving)
}
