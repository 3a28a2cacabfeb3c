//! Type signatures: the elements of a datatype in order, without their places.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A comparison gives up after so many runs, and finds nothing.
const MOST_STEPS: usize = 1 << 24;
const PARTS_SHOWN: usize = 4;

/// A class says how the bits of an element are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Class {
    Signed,
    Unsigned,
    Real,
    Boolean,
    WideCharacter,
    /// `MPI_BYTE`, `MPI_PACKED`, and whatever is not known.
    Untyped,
}

/// An element is a basic type. Those that are stored alike, as `MPI_INT` and `MPI_INT32_T` are,
/// count as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Element {
    pub class: Class,
    pub size: u8,
}

/// A signature is a series of elements, with its repeats left folded.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Signature(Vec<Part>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Part {
    Run(Element, u64),
    Repeat(Signature, u64),
}

/// A `Datatype` is what another rank needs to know of one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Datatype {
    /// Empty if it has none.
    pub name: String,
    pub is_predefined: bool,
    pub signature: Signature,
}

/// A difference is the first place where two signatures part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Difference {
    /// The bytes before it, and the elements.
    pub offset: u64,
    pub index: u64,
    pub elements: [Element; 2],
}

impl Element {
    pub const BYTE: Self = Self {
        class: Class::Untyped,
        size: 1,
    };
}

impl Signature {
    pub fn push(&mut self, element: Element, count: u64) {
        match self.0.last_mut() {
            _ if count == 0 => {}
            Some(Part::Run(last, before)) if *last == element => *before += count,
            _ => self.0.push(Part::Run(element, count)),
        }
    }

    pub fn repeat(&mut self, body: Self, turns: u64) {
        match body.0[..] {
            [] => {}
            _ if turns == 0 => {}
            [Part::Run(element, count)] => self.push(element, count * turns),
            _ => self.0.push(Part::Repeat(body, turns)),
        }
    }

    /// In bytes.
    pub fn size(&self) -> u64 {
        let size = |part: &Part| match part {
            Part::Run(element, count) => u64::from(element.size) * count,
            Part::Repeat(body, turns) => body.size() * turns,
        };
        self.0.iter().map(size).sum()
    }

    /// Compares the two as if each were repeated without end, so one answer serves every count: a
    /// message matches if it ends at or before the offset. Untyped bytes match anything.
    pub fn difference(&self, other: &Self) -> Option<Difference> {
        if self.0.is_empty() || other.0.is_empty() || self.is_untyped() || other.is_untyped() {
            return None;
        }
        let (one, other) = (self.period(), other.period());
        // Two periodic series that agree for both their periods together agree for ever.
        let end = one.size() + other.size();
        let mut walks = [Walk::new(one), Walk::new(other)];
        let mut runs = walks.each_mut().map(Walk::next_run);
        let (mut offset, mut index) = (0, 0);
        for _ in 0..MOST_STEPS {
            let elements = runs.map(|(element, _)| element);
            if elements[0] != elements[1] {
                return Some(Difference {
                    offset,
                    index,
                    elements,
                });
            }
            let count = runs[0].1.min(runs[1].1).min(end);
            (offset, index) = (offset + count * u64::from(elements[0].size), index + count);
            if offset >= end {
                break;
            }
            for (run, walk) in runs.iter_mut().zip(&mut walks) {
                run.1 -= count;
                if run.1 == 0 {
                    *run = walk.next_run();
                }
            }
        }
        None
    }

    fn is_untyped(&self) -> bool {
        self.0.iter().any(|part| match part {
            Part::Run(element, _) => element.class == Class::Untyped,
            Part::Repeat(body, _) => body.is_untyped(),
        })
    }

    fn period(&self) -> &Self {
        match &self.0[..] {
            [Part::Repeat(body, _)] => body.period(),
            _ => self,
        }
    }
}

/// A walk gives the runs of a signature that is repeated without end.
struct Walk<'a>(Vec<Level<'a>>);

struct Level<'a> {
    parts: &'a [Part],
    next: usize,
    turns: u64,
}

impl<'a> Walk<'a> {
    fn new(signature: &'a Signature) -> Self {
        Self(vec![Level {
            parts: &signature.0,
            next: 0,
            turns: u64::MAX,
        }])
    }

    fn next_run(&mut self) -> (Element, u64) {
        loop {
            let level = self.0.last_mut().expect("the outermost never ends");
            let part = level.parts.get(level.next);
            level.next += 1;
            match part {
                Some(&Part::Run(element, count)) if level.parts.len() == 1 => {
                    return (element, count.saturating_mul(level.turns));
                }
                Some(&Part::Run(element, count)) => return (element, count),
                Some(Part::Repeat(body, turns)) => {
                    let (parts, next, turns) = (&body.0[..], 0, *turns);
                    self.0.push(Level { parts, next, turns });
                }
                None if level.turns > 1 => (level.next, level.turns) = (0, level.turns - 1),
                None => _ = self.0.pop(),
            }
        }
    }
}

/// By its name in C.
impl fmt::Display for Element {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match (self.class, self.size) {
            (Class::Signed, 1) => "MPI_CHAR",
            (Class::Signed, 2) => "MPI_SHORT",
            (Class::Signed, 4) => "MPI_INT",
            (Class::Signed, 8) => "MPI_LONG",
            (Class::Signed, _) => "MPI_INTEGER16",
            (Class::Unsigned, 2) => "MPI_UNSIGNED_SHORT",
            (Class::Unsigned, 4) => "MPI_UNSIGNED",
            (Class::Unsigned, _) => "MPI_UNSIGNED_LONG",
            (Class::Real, 2) => "MPI_REAL2",
            (Class::Real, 4) => "MPI_FLOAT",
            (Class::Real, 8) => "MPI_DOUBLE",
            (Class::Real, _) => "MPI_LONG_DOUBLE",
            (Class::Boolean, _) => "MPI_C_BOOL",
            (Class::WideCharacter, _) => "MPI_WCHAR",
            (Class::Untyped, _) => "MPI_BYTE",
        })
    }
}

/// `{MPI_DOUBLE, 2 MPI_INT}`.
impl fmt::Display for Signature {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.0.iter().take(PARTS_SHOWN).map(|part| match part {
            Part::Run(element, 1) => element.to_string(),
            Part::Run(element, count) => format!("{count} {element}"),
            Part::Repeat(body, turns) => format!("{turns} {body}"),
        });
        let rest = (self.0.len() > PARTS_SHOWN).then(|| "...".into());
        let parts = Vec::from_iter(parts.chain(rest));
        write!(formatter, "{{{}}}", parts.join(", "))
    }
}

impl fmt::Display for Datatype {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.is_predefined, self.name.as_str()) {
            (_, "") => write!(formatter, "{}", self.signature),
            (true, name) => formatter.write_str(name),
            (false, name) => write!(formatter, "{name:?} {}", self.signature),
        }
    }
}
