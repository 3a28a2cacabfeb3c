//! Which releases of Open MPI the plugin knows the internal structures of.
//!
//! The build script and the generator of bindings read this file too, so it uses only `std`.

use std::fmt;

/// The version of the Open MPI that `MPICC` named when tagmq was built, if its headers were read.
const SITE_VERSION: Option<&str> = option_env!("TAGMQ_SITE_VERSION");

/// A layout is one way in which Open MPI arranges its structures. The version alone cannot tell a
/// debug build from another, so the plugin also compares the sizes of classes when it is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Made from the headers of the Open MPI that `MPICC` named.
    Site,
    OpenMpi41,
    OpenMpi500,
    OpenMpi507,
    OpenMpi60,
}

/// A row says which releases a stored layout serves, and where its bindings come from.
pub struct Stored {
    pub layout: Layout,
    pub series: [u32; 2],
    pub first: u32,
    /// `None` while the series is still served to its end.
    pub last: Option<u32>,
    /// The Debian release whose headers give `bindings/openmpi-SERIES.rs`.
    pub headers: &'static str,
}

#[rustfmt::skip]
pub const STORED: [Stored; 4] = [
    Stored { layout: Layout::OpenMpi41, series: [4, 1], first: 1, last: None, headers: "debian12" },
    Stored { layout: Layout::OpenMpi500, series: [5, 0], first: 0, last: Some(6), headers: "debian13" },
    Stored { layout: Layout::OpenMpi507, series: [5, 0], first: 7, last: None, headers: "debian13" },
    Stored { layout: Layout::OpenMpi60, series: [6, 0], first: 0, last: None, headers: "sid" },
];

/// This error says that no layout serves a version of Open MPI.
#[derive(Clone, Debug, PartialEq, Eq)]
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
        let stored = (STORED.iter()).find(|row| release.is_some_and(|it| row.serves(it)));
        let site = is_site.then_some(Self::Site);
        site.into_iter().chain(stored.map(|row| row.layout))
    }
}

impl Stored {
    /// A row of the series that a version is in, whether or not it serves that very release.
    pub fn of_series(version: &str) -> Option<&'static Self> {
        let [major, minor, _] = numbers(version)?;
        STORED.iter().find(|row| row.series == [major, minor])
    }

    /// Such as `5.0`.
    pub fn series(&self) -> String {
        format!("{}.{}", self.series[0], self.series[1])
    }

    fn serves(&self, [major, minor, patch]: [u32; 3]) -> bool {
        self.series == [major, minor]
            && (self.first..=self.last.unwrap_or(u32::MAX)).contains(&patch)
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(row) = STORED.iter().find(|row| row.layout == *self) else {
            let version = SITE_VERSION.unwrap_or_default();
            return write!(formatter, "built from the headers of Open MPI {version}");
        };
        let (series, first) = (row.series(), row.first);
        let end = (row.last).map_or("and later".into(), |last| format!("to {series}.{last}"));
        write!(formatter, "{series} (stored, for {series}.{first} {end})")
    }
}

impl UnknownLayout {
    pub fn cause(&self) -> String {
        format!("tagmq does not know the layout of Open MPI {}", self.0)
    }

    pub fn remedy(&self) -> String {
        let mut rows = Vec::from_iter(&STORED);
        rows.dedup_by_key(|row| row.series);
        let name = |row: &Stored| match row.first {
            0 => row.series(),
            first => format!("{0} from {0}.{first} on", row.series()),
        };
        let served = Vec::from_iter(rows.into_iter().map(name)).join(", or ");
        match Stored::of_series(&self.0) {
            Some(_) => format!(
                "build tagmq with MPICC set to that Open MPI's mpicc, which needs its internal \
                 headers, or use Open MPI {served}"
            ),
            None => format!("use Open MPI {served}"),
        }
    }
}

impl fmt::Display for UnknownLayout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}; {}", self.cause(), self.remedy())
    }
}

impl std::error::Error for UnknownLayout {}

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
        for (layout, versions) in [
            (Layout::OpenMpi41, ["4.1.1", "4.1.9a1"]),
            (Layout::OpenMpi500, ["5.0.0", "5.0.6"]),
            (Layout::OpenMpi507, ["5.0.7", "5.0.11rc2"]),
            (Layout::OpenMpi60, ["6.0.0rc2", "6.0.3"]),
        ] {
            assert_eq!(versions.map(stored), [Some(layout); 2]);
        }
        for version in ["4.0.7", "4.1.0", "5.1.0", "6.1.0a1", "4.1", "MPICH", ""] {
            assert_eq!(stored(version), None, "{version}");
        }
    }

    #[test]
    fn a_refusal_lists_what_is_served() {
        let refusal = Layout::for_version("4.0.7").unwrap_err().to_string();
        assert!(refusal.ends_with("use Open MPI 4.1 from 4.1.1 on, or 5.0, or 6.0"));
    }
}
