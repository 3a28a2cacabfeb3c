//! A point-to-point messaging layer: one tag-matching engine above shared memory, PSM2, PSM,
//! libfabric and UCX.
#![warn(missing_docs)]

#[allow(missing_docs)]
mod endpoint;
#[allow(missing_docs)]
mod engine;
#[allow(missing_docs)]
mod matching;
#[cfg(plugin)]
mod mtl;
#[cfg(any(has_psm2, has_psm))]
mod psm;
#[allow(missing_docs)]
mod region;
#[allow(missing_docs)]
mod settings;
#[allow(missing_docs)]
mod transport;

pub use settings::{SettingError, Settings};

/// What the program, the benchmarks and the tests need. It may change in any release.
#[doc(hidden)]
pub mod internals {
    pub use crate::region::Region;

    pub mod endpoint {
        pub use crate::endpoint::*;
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
    pub mod transport {
        pub use crate::transport::*;
    }
}
