//! Which Open MPIs the plugin knows the internal structures of.

use std::fmt;

/// The version of the Open MPI that `MPICC` named when tagmq was built, if its headers were read.
const SITE_VERSION: Option<&str> = option_env!("TAGMQ_SITE_VERSION");

/// A set of bindings in the plugin. The version alone cannot tell a debug build from another, so
/// the plugin also compares the sizes of Open MPI's classes when it is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Made from the headers of the Open MPI that `MPICC` named.
    Site,
    /// Stored. It serves 4.1.2 and later, with or without CUDA.
    OpenMpi41,
    /// Stored. It serves 5.0.7 and later.
    OpenMpi50,
}

/// No layout serves this version of Open MPI.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}; {}", self.cause(), self.remedy())]
pub struct UnknownLayout(pub String);

impl Layout {
    /// The best layout for a version such as `4.1.4` or `5.0.8rc1`.
    pub fn for_version(version: &str) -> Result<Self, UnknownLayout> {
        (Self::candidates(version).next()).ok_or_else(|| UnknownLayout(version.into()))
    }

    /// Every layout that may serve a version, best first.
    pub fn candidates(version: &str) -> impl Iterator<Item = Self> + use<> {
        let release = numbers(version);
        let is_site = release.is_some() && SITE_VERSION.and_then(numbers) == release;
        let stored = match release {
            Some([4, 1, release]) if release >= 2 => Some(Self::OpenMpi41),
            Some([5, 0, release]) if release >= 7 => Some(Self::OpenMpi50),
            _ => None,
        };
        is_site.then_some(Self::Site).into_iter().chain(stored)
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Site => {
                let version = SITE_VERSION.unwrap_or_default();
                write!(formatter, "built from the headers of Open MPI {version}")
            }
            Self::OpenMpi41 => formatter.write_str("4.1 (stored, for 4.1.2 and later)"),
            Self::OpenMpi50 => formatter.write_str("5.0 (stored, for 5.0.7 and later)"),
        }
    }
}

impl UnknownLayout {
    pub fn cause(&self) -> String {
        format!("tagmq does not know the layout of Open MPI {}", self.0)
    }

    pub fn remedy(&self) -> &'static str {
        match numbers(&self.0) {
            Some([4, 1, _] | [5, 0, _]) => {
                "build tagmq with MPICC set to that Open MPI's mpicc, which needs its internal \
                 headers, or use Open MPI 4.1 from 4.1.2 on, or 5.0 from 5.0.7 on"
            }
            _ => "use Open MPI 4.1 from 4.1.2 on, or 5.0 from 5.0.7 on",
        }
    }
}

fn numbers(version: &str) -> Option<[u32; 3]> {
    let mut parts = version.split(|next: char| !next.is_ascii_digit());
    let mut next = || parts.next()?.parse().ok();
    Some([next()?, next()?, next()?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_layout_serves_only_the_releases_that_share_it() {
        let stored = |version| Layout::candidates(version).find(|&found| found != Layout::Site);
        for version in ["4.1.2", "4.1.9a1"] {
            assert_eq!(stored(version), Some(Layout::OpenMpi41));
        }
        for version in ["5.0.7", "5.0.11rc2"] {
            assert_eq!(stored(version), Some(Layout::OpenMpi50));
        }
        for version in [
            "4.0.7", "4.1.1", "5.0.6", "5.1.0", "6.0.0", "4.1", "MPICH", "",
        ] {
            assert_eq!(stored(version), None, "{version}");
        }
    }
}
