//! The names of the transports, below both the settings and the transports that use them.

use std::fmt;

/// A transport, as users name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Kind {
    Shm,
    Psm2,
    Psm,
    Ofi,
    Ucx,
}

impl Kind {
    pub const ALL: [Self; 5] = [Self::Shm, Self::Psm2, Self::Psm, Self::Ofi, Self::Ucx];

    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Psm2 => "psm2",
            Self::Psm => "psm",
            Self::Ofi => "ofi",
            Self::Ucx => "ucx",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
