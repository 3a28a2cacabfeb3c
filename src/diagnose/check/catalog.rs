//! The calls and datatypes that a rank has met or been told of, so that a note can be short.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use serde::{Deserialize, Serialize};

use super::signature::{Datatype, Difference};
use crate::diagnose::stack::Call;

/// An `Id` is a hash of what it names, so every rank has the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Id(pub u64);

impl Id {
    pub fn of(value: impl Hash) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::default().hash_one(value))
    }
}

/// An amount is a count of a datatype.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amount {
    pub datatype: Id,
    pub count: u64,
    /// In bytes.
    pub len: u64,
}

/// A definition is what an [`Id`] stands for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Definition {
    Call(Call),
    Datatype(Datatype),
}

/// The catalog holds each definition once, whichever ranks have sent it.
#[derive(Default)]
pub struct Catalog {
    definitions: HashMap<Id, Definition>,
    differences: HashMap<[Id; 2], Option<Difference>>,
}

impl Catalog {
    pub fn add_call(&mut self, call: &Call) -> Id {
        let (id, call) = (Id::of(call), || Definition::Call(call.clone()));
        self.definitions.entry(id).or_insert_with(call);
        id
    }

    pub fn add_datatype(&mut self, datatype: Datatype) -> Id {
        let id = Id::of(&datatype);
        self.define(id, Definition::Datatype(datatype));
        id
    }

    pub(super) fn define(&mut self, id: Id, definition: Definition) {
        self.definitions.entry(id).or_insert(definition);
    }

    pub(super) fn get(&self, id: Id) -> Option<&Definition> {
        self.definitions.get(&id)
    }

    pub fn call(&self, id: Id) -> Option<&Call> {
        match self.get(id)? {
            Definition::Call(call) => Some(call),
            Definition::Datatype(_) => None,
        }
    }

    pub(super) fn datatype(&self, id: Id) -> Option<&Datatype> {
        match self.get(id)? {
            Definition::Datatype(datatype) => Some(datatype),
            Definition::Call(_) => None,
        }
    }

    /// Where the two differ, in the bytes that both have.
    pub(super) fn difference(&mut self, one: Amount, other: Amount) -> Option<Difference> {
        let pair = [one.datatype, other.datatype];
        if pair[0] == pair[1] {
            return None;
        }
        if !self.differences.contains_key(&pair) {
            let [one, other] = pair.map(|id| Some(&self.datatype(id)?.signature));
            self.differences.insert(pair, one?.difference(other?));
        }
        self.differences[&pair].filter(|it| it.offset < one.len.min(other.len))
    }
}
