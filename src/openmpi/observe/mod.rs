//! What `tagmq why` and the report learn of a rank, and the setting `strict`.
//!
//! | File | Its part |
//! |---|---|
//! | `why` | The rank's driver, and when to serve it. |
//! | `watch`, `waits`, `state` | What a long wait makes known, and the answer that is made of that. |
//! | `calls`, `detours` | The entries that are timed while the job records. |
//! | `account`, `ledger`, `report` | What they record, and the `report` setting's file. |

pub mod account;
pub mod calls;
mod detours;
mod ledger;
pub mod report;
pub mod state;
pub mod waits;
pub mod watch;
pub mod why;
