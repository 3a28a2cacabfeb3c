//! Collectives, on one host or many, apart from MPI.
//!
//! Each algorithm is an `async fn`, which [`blocking`] compiles again as a plain function. So one
//! text serves all three forms. On a host a member *posts* bytes on its own [`Board`], where the
//! others *read* them. Between hosts, and when a board is full, the bytes travel as messages
//! through [`Mail`].
//!
//! Nothing here has a clock, a waker or a lock. Whoever owns the calls polls them one at a time.

pub mod blocking;
mod board;
mod bounce;
mod bounce_cells;
mod buffers;
mod call;
mod kernels;
mod mail;
mod messages;
pub mod nonblocking;
mod posts;
mod process;
mod shapes;
mod task;
mod team;
mod topology;
mod writer;

pub use board::Board;
pub use buffers::{Blocks, Layout, Span};
pub use call::{Awaited, Call, Looks, Owner};
pub use kernels::{Element, Kernel, Operator, Scalar};
pub use mail::{Arrival, Mail, TAG_MARK, Ticket, is_notice};
pub use process::{Process, Traffic};
pub use task::{Edge, Operation, Task};
pub use team::{Failure, Kind, Lane, Team, Turn};
pub use topology::{Member, Members};
