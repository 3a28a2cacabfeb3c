//! A point-to-point messaging layer: one tag-matching engine above shared memory, PSM2, PSM,
//! libfabric and UCX.
//!
//! Open MPI loads it as a plugin. This library offers the same engine without MPI, and with
//! `default-features = false` it needs no Open MPI to build.
//!
//! A [`Domain`] owns the transports. Each of its [`Endpoint`]s has an address, which is plain
//! bytes. Two endpoints that have connected to each other's address can exchange:
//!
//! - tagged messages, with [`Endpoint::send`] and [`Endpoint::receive`];
//! - active messages, with [`Endpoint::send_active`] and [`Endpoint::set_handler`];
//! - the contents of registered [`Memory`], with [`Endpoint::put`] and [`Endpoint::get`].
//!
//! Each operation is a [`Request`], which owns its buffer until it is over. A [`Counter`] counts
//! completions, and can start further operations.
//!
//! ```
//! use tagmq::{Domain, Settings};
//!
//! let mut settings = Settings::default();
//! settings.set("transports", "shm")?; // Leave this out to reach other hosts too.
//!
//! // These two would usually be in different processes.
//! let left = Domain::open(&settings)?.endpoint()?;
//! let right = Domain::open(&settings)?.endpoint()?;
//! let to_right = left.connect(&right.address())?;
//! let to_left = right.connect(&left.address())?;
//!
//! left.send(to_right, 0x2A, b"hello".to_vec()).wait()?;
//!
//! // From anyone, with any tag from 0x20 to 0x2F.
//! let (status, buffer) = right.receive(None, 0x20, !0xF, vec![0; 64]).wait()?;
//! assert_eq!((status.peer, status.tag), (to_left, 0x2A));
//! assert_eq!(&buffer[..status.len], b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![warn(missing_docs)]
#![cfg_attr(
    not(feature = "internals"),
    allow(
        dead_code,
        unused_imports,
        reason = "the plugin and the program use the rest"
    )
)]

mod api;
#[allow(missing_docs)]
mod coll;
#[allow(missing_docs)]
#[cfg(feature = "mtl")]
mod diagnose;
#[allow(missing_docs)]
mod engine;
#[allow(missing_docs)]
mod matching;
#[allow(missing_docs)]
#[cfg(feature = "mtl")]
mod openmpi;
#[allow(missing_docs)]
mod settings;
#[allow(missing_docs)]
mod sys;
#[allow(missing_docs)]
mod transport;
#[allow(missing_docs)]
mod worker;

pub use api::{
    ActiveMessage, Closing, Counter, Domain, Endpoint, Error, Failure, Memory, MemoryKey, Peer,
    Request, Status,
};
pub use bytes::Bytes;
pub use settings::{SettingError, Settings};

/// What the program, the benchmarks and the tests need. It may change in any release.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::sys::EventThread;
    pub use crate::sys::region::Region;

    pub mod coll {
        pub use crate::coll::*;
    }
    pub mod worker {
        pub use crate::worker::*;
    }
    #[cfg(feature = "mtl")]
    pub mod layout {
        pub use crate::openmpi::releases::*;
    }
    pub mod matching {
        pub use crate::matching::*;
    }
    pub mod engine {
        pub use crate::engine::*;
    }
    pub mod settings {
        pub use crate::settings::*;
    }
    pub mod sync {
        pub use crate::sys::sync::*;
    }
    pub mod transport {
        pub use crate::transport::*;
    }
    #[cfg(feature = "mtl")]
    pub use crate::diagnose::{report, socket, stack, why};
}
