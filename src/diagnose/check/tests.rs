use std::collections::HashSet;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::*;
use crate::diagnose::stack::{Call, Frame};
use crate::engine::PeerId;

const fn element(class: Class, size: u8) -> Element {
    Element { class, size }
}

const INT: Element = element(Class::Signed, 4);
const FLOAT: Element = element(Class::Real, 4);
const DOUBLE: Element = element(Class::Real, 8);
const PEER: PeerId = PeerId(1);

fn plain(elements: &[Element]) -> Signature {
    let mut signature = Signature::default();
    elements.iter().for_each(|&it| signature.push(it, 1));
    signature
}

/// A signature, and its elements spelled out.
fn random_signature(random: &mut Rng, depth: u32) -> (Signature, Vec<Element>) {
    let (mut signature, mut spelled) = (Signature::default(), Vec::new());
    for _ in 0..random.usize(1..=2) {
        let count = random.usize(0..4);
        if depth > 0 && random.bool() {
            let (body, elements) = random_signature(random, depth - 1);
            signature.repeat(body, count as u64);
            spelled.extend(elements.repeat(count));
        } else {
            let element = [INT, INT, INT, FLOAT, DOUBLE][random.usize(..5)];
            signature.push(element, count as u64);
            spelled.extend([element].repeat(count));
        }
    }
    (signature, spelled)
}

#[test]
fn signatures_differ_where_their_spelled_out_elements_do() {
    let (mut random, mut late) = (Rng::with_seed(26), 0);
    for _ in 0..10_000 {
        let (one, spelled) = random_signature(&mut random, 3);
        let (other, other_spelled) = match random.bool() {
            true => random_signature(&mut random, 3),
            false => {
                let count = random.usize(..=3 * spelled.len());
                let start = Vec::from_iter(spelled.iter().copied().cycle().take(count));
                (plain(&start), start)
            }
        };
        let bytes = |all: &mut dyn Iterator<Item = &Element>| all.map(|it| it.size as u64).sum();
        assert_eq!(one.size(), bytes(&mut spelled.iter()));
        let pairs = spelled.iter().cycle().zip(other_spelled.iter().cycle());
        let mut pairs = pairs
            .take(4 * (spelled.len() + other_spelled.len()))
            .enumerate();
        let expected = pairs.find(|(_, (a, b))| a != b).map(|(index, (&a, &b))| {
            let offset = bytes(&mut spelled.iter().cycle().take(index));
            (index as u64, offset, [a, b])
        });
        let found = one.difference(&other);
        let found = found.map(|it| (it.index, it.offset, it.elements));
        assert_eq!(found, expected, "{one:?} {other:?}");
        late += usize::from(found.is_some_and(|it| it.0 > spelled.len() as u64));
    }
    assert!(late > 100, "few cases differ only after a whole period");
}

#[test]
fn long_signatures_stay_folded_and_bytes_match_anything() {
    let (mut long, mut records) = (Signature::default(), Signature::default());
    long.push(INT, 1 << 40);
    long.push(FLOAT, 1);
    assert_eq!(plain(&[INT]).difference(&long).unwrap().index, 1 << 40);
    records.repeat(plain(&[DOUBLE, INT]), 1 << 40);
    assert_eq!(records.difference(&plain(&[DOUBLE, INT])), None);
    assert_eq!(records.difference(&plain(&[Element::BYTE])), None);
}

#[test]
fn overlaps_are_those_of_the_bytes() {
    let mut random = Rng::with_seed(7);
    let mut range = |longest: usize| {
        let start = random.usize(..300);
        start..start + random.usize(..longest)
    };
    for _ in 0..300 {
        let [one, other] = [(); 2].map(|()| Vec::from_iter((0..6).map(|_| range(8))));
        let bytes = HashSet::<usize>::from_iter(one.iter().cloned().flatten());
        let is_shared = other
            .iter()
            .cloned()
            .flatten()
            .any(|it| bytes.contains(&it));
        assert_eq!(blocks_meet(&one, &other), is_shared);

        let (mut extents, ranges) = (Extents::default(), [2, 9, 40, 40, 200].map(&mut range));
        (ranges.iter().cloned().zip(0..)).for_each(|(range, name)| extents.insert(range, name));
        extents.remove(ranges[2].clone(), 2);
        let sought = range(30);
        let meets = |&name: &usize| sought.clone().any(|byte| ranges[name].contains(&byte));
        let expected = HashSet::<_>::from_iter([0, 1, 3, 4].into_iter().filter(meets));
        assert_eq!(
            HashSet::from_iter(extents.meeting(sought.clone())),
            expected
        );
    }
}

struct Ranks;

impl Naming for Ranks {
    fn rank(&self, peer: PeerId) -> String {
        format!("rank {}", peer.index())
    }

    fn comm(&self, _: u32) -> String {
        "world".into()
    }
}

/// Rank 0 judges what rank 1 says. Each knows the other as `PEER`.
#[derive(Default)]
struct Pair([Ledger; 2]);

impl Pair {
    fn call(&mut self, rank: usize, name: &str, line: u32) -> Id {
        let (file, line, function) = ("halo.py".into(), Some(line), None);
        self.0[rank].catalog.add_call(&Call {
            name: Some(name.into()),
            script: vec![Frame {
                file,
                line,
                function,
            }],
            ..Call::default()
        })
    }

    fn amount(&mut self, rank: usize, count: u64, elements: &[Element]) -> Amount {
        let signature = plain(elements);
        let len = count * signature.size();
        let datatype = self.0[rank].catalog.add_datatype(Datatype {
            name: String::new(),
            is_predefined: false,
            signature,
        });
        Amount {
            datatype,
            count,
            len,
        }
    }

    fn deliver(&mut self) {
        for (_, note) in std::mem::take(&mut self.0[1].outbox) {
            let note = Note::decode(&note.encode()).unwrap();
            assert!(self.0[0].take(PEER, note).is_none());
        }
    }

    fn send(&mut self, number: u64, count: u64, elements: &[Element], is_ready: bool) -> Match {
        let (call, amount) = (self.call(1, "MPI_Send", 3), self.amount(1, count, elements));
        let (context, tag, from, len) = (0, 5, PEER, amount.len);
        self.0[1].label(
            PEER,
            number,
            Label {
                call,
                amount,
                context,
                tag,
                is_ready,
            },
        );
        self.deliver();
        Match {
            from,
            number,
            tag,
            len,
        }
    }

    fn receive(&mut self, count: u64, elements: &[Element], posted: u64, message: Match) {
        let side = Side {
            rank: PeerId::SELF,
            call: self.call(0, "MPI_Recv", 9),
            amount: Some(self.amount(0, count, elements)),
            context: 0,
            route: Route::From(None, Some(5)),
        };
        self.0[0].matched(&side, posted, message);
    }

    fn enter(&mut self, rank: usize, count: u64, change: impl FnOnce(&mut Entered)) {
        let common = Common {
            call: self.call(rank, "MPI_Reduce", 20 + rank as u32),
            context: 0,
            kind: 1,
            root: Some(0),
            operation: Some("MPI_SUM".into()),
            amount: Some(self.amount(rank, count, &[INT])),
            lengths: None,
        };
        let (ring, sent, expected) = (Some([PEER; 2]), Vec::new(), Vec::new());
        let mut entered = Entered {
            common,
            ring,
            sent,
            expected,
        };
        change(&mut entered);
        self.0[rank].enter(entered);
        self.deliver();
    }

    fn rules(&mut self) -> Vec<Rule> {
        self.0[0].findings.drain(..).map(|it| it.rule).collect()
    }
}

#[test]
fn a_message_is_judged_by_its_own_label_and_only_as_far_as_it_goes() {
    let mut pair = Pair::default();
    let one = pair.send(1, 1, &[DOUBLE], false);
    let two = pair.send(2, 2, &[DOUBLE], false);
    let nine = pair.send(3, 9, &[INT], false);
    pair.receive(8, &[INT], 0, nine);
    assert_eq!(pair.rules(), [Rule::TooShort(36)]);
    pair.receive(5, &[DOUBLE, INT], 0, one);
    assert_eq!(pair.rules(), []);
    pair.receive(5, &[DOUBLE, INT], 0, two);
    assert!(matches!(pair.rules()[..], [Rule::Types(at)] if at.index == 1));
}

#[test]
fn a_label_that_may_be_anothers_is_not_used() {
    let mut pair = Pair::default();
    let message = pair.send(1, 2, &[FLOAT], false);
    pair.receive(2, &[INT], 0, Match { tag: 6, ..message });
    let message = pair.send(2, 2, &[FLOAT], false);
    pair.0[0].take(PEER, Note::Renumbered);
    pair.receive(2, &[INT], 0, message);
    assert_eq!(pair.rules(), []);
}

#[test]
fn a_ready_send_must_follow_its_receive() {
    let mut pair = Pair::default();
    let before = pair.0[0].now();
    let messages = [1, 2].map(|number| pair.send(number, 1, &[INT], true));
    pair.receive(1, &[INT], before, messages[0]);
    assert_eq!(pair.rules(), []);
    pair.receive(1, &[INT], pair.0[0].now(), messages[1]);
    assert_eq!(pair.rules(), [Rule::ReadyTooSoon]);
}

#[test]
fn collectives_are_paired_in_order_whichever_member_is_ahead() {
    type Change = fn(&mut Entered);
    let changes: [(Change, Rule); 5] = [
        (|it| it.common.kind = 2, Rule::OtherCall),
        (|it| it.common.root = Some(1), Rule::OtherRoot),
        (|it| it.common.operation = None, Rule::OtherOperation),
        (
            |it| it.common.amount.as_mut().unwrap().len += 4,
            Rule::OtherLength,
        ),
        (|it| it.common.lengths = Some(Id(1)), Rule::OtherCounts),
    ];
    let mut pair = Pair::default();
    for (change, rule) in changes {
        for order in [[0, 1], [1, 0]] {
            (1..4).for_each(|count| pair.enter(order[0], count, |_| ()));
            (1..3).for_each(|count| pair.enter(order[1], count, |_| ()));
            assert_eq!(pair.rules(), []);
            pair.enter(order[1], 3, change);
            assert_eq!(pair.rules(), [rule]);
        }
    }
    let (sent, expected) = (pair.amount(1, 1, &[FLOAT]), pair.amount(0, 1, &[INT]));
    pair.enter(1, 1, |it| it.sent.push((PEER, sent)));
    pair.enter(0, 1, |it| it.expected.push((PEER, expected)));
    assert!(matches!(pair.rules()[..], [Rule::OtherType(_)]));
}

#[test]
fn a_mistake_is_told_once_and_is_not_lost_with_a_silent_printer() {
    let mut pair = Pair::default();
    let message = pair.send(1, 3, &[DOUBLE, INT], false);
    pair.receive(5, &[DOUBLE, FLOAT], 0, message);
    let (finding, catalog) = (&pair.0[0].findings[0], &pair.0[0].catalog);
    let (mut printer, mut finders) = (Teller::default(), [(); 3].map(|()| Teller::default()));
    for finder in &mut finders {
        finder.printer = Some(PEER);
        (0..2).for_each(|_| finder.find(finding, catalog, &Ranks));
        assert!(finder.is_waiting() && finder.outbox.len() == 1);
    }
    for finder in &mut finders[..2] {
        printer.take(PEER, finder.outbox.remove(0).1);
        finder.take(PEER, printer.outbox.remove(0).1);
    }
    let later = Instant::now() + Duration::from_secs(60);
    finders.iter_mut().for_each(|finder| finder.expire(later));
    let text = "Mistake: rank 1 sends MPI_INT as element 2, but rank 0 receives it as MPI_FLOAT.
  rank 1  MPI_Send of 3 {MPI_DOUBLE, MPI_INT} to rank 0, tag 5, on world        halo.py:3
  rank 0  MPI_Recv of 5 {MPI_DOUBLE, MPI_FLOAT} from any rank, tag 5, on world  halo.py:9
";
    assert_eq!(printer.texts, [text]);
    assert_eq!(finders.map(|it| it.texts), [vec![], vec![], vec![text]]);
}
