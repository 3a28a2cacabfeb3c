//! The rules of `tagmq run --check`. Nothing here sees Open MPI's types.
//!
//! Just ahead of each message, its sender posts a [`Note`] that names its call and its type. The
//! receiver's [`Ledger`] judges the match. Members compare their collectives in the same way. What
//! is wrong becomes a [`Finding`], which the [`Teller`] has rank 0 print, once for the job.

mod catalog;
mod collectives;
mod finding;
mod ledger;
mod note;
mod overlap;
mod signature;
mod teller;
#[cfg(test)]
mod tests;

pub use catalog::{Amount, Catalog, Id};
pub use collectives::{Common, Entered};
pub use finding::{Finding, Naming, Route, Rule, Side};
pub use ledger::{Ledger, Match};
pub use note::{Label, Note};
pub use overlap::{Extents, blocks_meet};
pub use signature::{Class, Datatype, Element, Signature};
pub use teller::Teller;
