//! What `tagmq why` and the report learn of a rank, and the setting `strict`.

pub mod account;
pub mod calls;
pub mod report;
pub mod state;
pub mod watch;
pub mod why;
