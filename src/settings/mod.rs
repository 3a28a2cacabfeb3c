//! The one table of settings. It drives MCA registration, `tagmq info` and the Rust API.

mod kind;
mod parse;

use std::path::PathBuf;
use std::time::Duration;

pub use self::kind::Kind;
use self::parse::{
    on_deadlock, on_stall, or_auto, provider, seconds, size, small_number, switch, transports, wait,
};

/// How tagmq behaves. Start from the default and change it with [`Settings::set`].
#[derive(Clone, Debug)]
pub struct Settings {
    pub(crate) transports: Transports,
    pub(crate) ofi_provider: Option<String>,
    pub(crate) psm_unit: Option<u32>,
    pub(crate) psm_port: Option<u32>,
    pub(crate) unexpected_limit: usize,
    /// `None` chooses by timing.
    pub(crate) single_copy: Option<bool>,
    pub(crate) shortcut: bool,
    pub(crate) collectives: bool,
    pub(crate) connect_timeout: Duration,
    /// `None` forces only against a peer that cannot answer.
    pub(crate) close_timeout: Option<Duration>,
    pub(crate) stall_report: Duration,
    pub(crate) on_stall: OnStall,
    /// `None` in either follows `check`.
    on_deadlock: Option<OnDeadlock>,
    strict: Option<bool>,
    pub(crate) check: bool,
    pub(crate) warn_unreceived: bool,
    pub(crate) helper: bool,
    pub(crate) progress_thread: bool,
    pub(crate) wait: Wait,
    pub(crate) report: Option<PathBuf>,
    pub(crate) stats: bool,
    pub(crate) verbose: u32,
}

/// What a blocking call does while nothing moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    Auto,
    Spin,
    Sleep,
}

/// What follows a stall's report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OnStall {
    Report,
    Abort,
}

/// What follows the proof of a deadlock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OnDeadlock {
    Report,
    Abort,
    Ignore,
}

/// Which transports to open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Transports {
    /// Those that are needed and usable, apart from these.
    AutoExcept(Vec<Kind>),
    /// These, each of which must open.
    Only(Vec<Kind>),
}

impl Transports {
    pub fn allows(&self, kind: Kind) -> bool {
        match self {
            Self::AutoExcept(excluded) => !excluded.contains(&kind),
            Self::Only(named) => named.contains(&kind),
        }
    }

    /// Those to try, in order. A job on one host needs no network if it may share memory.
    pub fn candidates(&self, spans_hosts: bool) -> Vec<Kind> {
        match self {
            Self::Only(named) => named.clone(),
            _ if !spans_hosts && self.allows(Kind::Shm) => vec![Kind::Shm],
            _ => Vec::from_iter(Kind::ALL.into_iter().filter(|&kind| self.allows(kind))),
        }
    }

    /// Whether failing to open this candidate is an error.
    pub fn requires(&self, kind: Kind) -> bool {
        kind == Kind::Shm || matches!(self, Self::Only(_))
    }
}

/// A setting that does not exist, or a value that makes no sense for it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SettingError {
    /// No setting has this name.
    #[error("there is no setting named {name:?}; the settings are {}", names())]
    #[non_exhaustive]
    Unknown {
        /// The name given.
        name: String,
    },
    /// The setting does not accept the value.
    #[error("the setting {name} cannot be {value:?}; it accepts {accepts}")]
    #[non_exhaustive]
    Invalid {
        /// The setting's name.
        name: &'static str,
        /// The value given.
        value: String,
        /// What would have been accepted.
        accepts: &'static str,
    },
}

/// One row of the table.
pub struct Setting {
    pub name: &'static str,
    pub default: &'static str,
    pub accepts: &'static str,
    pub meaning: &'static str,
    /// Returns whether the text was accepted.
    apply: fn(&mut Settings, &str) -> bool,
}

/// The one setting whose value is a name, and so is taken as it is.
const REPORT: &str = "report";
const SECONDS: &str = "a number of seconds, or a time such as 500ms or 2m";
const SWITCH: &str = "0 or 1 (also off, on, false, true, no, yes, disabled, enabled)";

pub const TABLE: [Setting; 22] = [
    Setting {
        name: "transports",
        default: "auto",
        accepts: "auto, a list from shm, psm2, psm, ofi, ucx, or ^ and a list to leave out of auto",
        meaning: "The transports allowed. Without shm, local peers use the named one too.",
        apply: |to, text| store(&mut to.transports, transports(text)),
    },
    Setting {
        name: "ofi_provider",
        default: "auto",
        accepts: "auto, or one core provider, such as net, tcp, udp, verbs, efa or gni",
        meaning: "The libfabric provider. tagmq adds ofi_rxm or ofi_rxd where needed.",
        apply: |to, text| store(&mut to.ofi_provider, or_auto(text, provider)),
    },
    Setting {
        name: "psm_unit",
        default: "auto",
        accepts: "auto, or an adapter's number, from 0",
        meaning: "The PSM2 or PSM adapter. By default the library chooses.",
        apply: |to, text| store(&mut to.psm_unit, or_auto(text, small_number)),
    },
    Setting {
        name: "psm_port",
        default: "auto",
        accepts: "auto, or a port's number, from 1",
        meaning: "The port of the PSM2 or PSM adapter. By default the library chooses.",
        apply: |to, text| {
            let port = |text: &str| small_number(text).filter(|&port| port > 0);
            store(&mut to.psm_port, or_auto(text, port))
        },
    },
    Setting {
        name: "unexpected_limit",
        default: "256M",
        accepts: "a number of bytes, with an optional K, M or G",
        meaning: "Bytes of unmatched payload that a rank will hold.",
        apply: |to, text| store(&mut to.unexpected_limit, size(text)),
    },
    Setting {
        name: "single_copy",
        default: "auto",
        accepts: "auto, on or off",
        meaning: "Cross-process copies of large messages. auto uses them where they prove faster.",
        apply: |to, text| store(&mut to.single_copy, or_auto(text, switch)),
    },
    Setting {
        name: "shortcut",
        default: "1",
        accepts: SWITCH,
        meaning: "Take every message before Open MPI's pml/cm builds its own request for it.",
        apply: |to, text| store(&mut to.shortcut, switch(text)),
    },
    Setting {
        name: "collectives",
        default: "1",
        accepts: SWITCH,
        meaning: "Do the collectives of intracommunicators. 0 leaves them to Open MPI.",
        apply: |to, text| store(&mut to.collectives, switch(text)),
    },
    Setting {
        name: "connect_timeout",
        default: "30",
        accepts: "a number of seconds above 0, or a time such as 500ms or 2m",
        meaning: "Seconds before a peer that the network cannot reach becomes an error.",
        apply: |to, text| {
            let timeout = seconds(text).filter(|timeout| !timeout.is_zero());
            store(&mut to.connect_timeout, timeout)
        },
    },
    Setting {
        name: "close_timeout",
        default: "auto",
        accepts: "auto, a number of seconds, or a time such as 500ms or 2m",
        meaning: "Seconds of graceful closing before force; 0 forces at once. auto waits for as long as data for a live peer is undelivered.",
        apply: |to, text| store(&mut to.close_timeout, or_auto(text, seconds)),
    },
    Setting {
        name: "stall_report",
        default: "0",
        accepts: SECONDS,
        meaning: "Seconds without progress after which the job prints what it waits for; 0 is off.",
        apply: |to, text| store(&mut to.stall_report, seconds(text)),
    },
    Setting {
        name: "on_stall",
        default: "report",
        accepts: "report or abort",
        meaning: "What follows a stall_report. abort ends the job once no rank at all has made progress for that long.",
        apply: |to, text| store(&mut to.on_stall, on_stall(text)),
    },
    Setting {
        name: "on_deadlock",
        default: "auto",
        accepts: "auto, report, abort or ignore",
        meaning: "What follows the proof of a deadlock. abort reports it and ends the job, and ignore does not look for one. auto is report, or abort under check.",
        apply: |to, text| store(&mut to.on_deadlock, or_auto(text, on_deadlock)),
    },
    Setting {
        name: "strict",
        default: "auto",
        accepts: "auto, 0 or 1",
        meaning: "A program's standard send completes only when it is matched, which exposes any reliance on buffering. auto is 0, or 1 under check.",
        apply: |to, text| store(&mut to.strict, or_auto(text, switch)),
    },
    Setting {
        name: "check",
        default: "0",
        accepts: SWITCH,
        meaning: "Look for mistakes in the program's use of MPI. A job that has one ends with a failure.",
        apply: |to, text| store(&mut to.check, switch(text)),
    },
    Setting {
        name: "warn_unreceived",
        default: "1",
        accepts: SWITCH,
        meaning: "List the messages never received, at finalize.",
        apply: |to, text| store(&mut to.warn_unreceived, switch(text)),
    },
    Setting {
        name: "wait",
        default: "auto",
        accepts: "auto, spin or sleep",
        meaning: "What a blocking call does while nothing moves. auto spins and then sleeps, spin never sleeps, and sleep does at once.",
        apply: |to, text| store(&mut to.wait, wait(text)),
    },
    Setting {
        name: "helper",
        default: "1",
        accepts: SWITCH,
        meaning: "A thread moves messages for a rank that is outside MPI, when a peer waits for them. With 0, data moves only inside calls, unless progress_thread is set.",
        apply: |to, text| store(&mut to.helper, switch(text)),
    },
    Setting {
        name: "progress_thread",
        default: "0",
        accepts: SWITCH,
        meaning: "Move data even while both sides compute, and run the Rust library's handlers in the background.",
        apply: |to, text| store(&mut to.progress_thread, switch(text)),
    },
    Setting {
        name: REPORT,
        default: "none",
        accepts: "none, or a file's name",
        meaning: "Write where an MPI job's time went: a page, or JSON if the name ends in .json. In the name, %j is the job and %u the user.",
        apply: |to, text| {
            // `report 1` is meant as a switch, and would leave a page in a file named 1.
            let file = match switch(&text.to_ascii_lowercase()) {
                Some(is_on) => (!is_on).then_some(None),
                None => Some((!text.eq_ignore_ascii_case("none")).then(|| text.into())),
            };
            store(&mut to.report, file)
        },
    },
    Setting {
        name: "stats",
        default: "0",
        accepts: SWITCH,
        meaning: "Print counters at finalize.",
        apply: |to, text| store(&mut to.stats, switch(text)),
    },
    Setting {
        name: "verbose",
        default: "0",
        accepts: "0 (silent), 1 (routes), 2 (details) or more (everything)",
        meaning: "Log to standard error.",
        apply: |to, text| {
            let level = small_number(text).or_else(|| switch(text).map(u32::from));
            store(&mut to.verbose, level)
        },
    },
];

impl Settings {
    /// Changes one setting. Letter case, spaces and a trailing comma make no difference,
    /// except in a file's name, and an empty value restores the default.
    ///
    /// ```
    /// let mut settings = tagmq::Settings::default();
    /// settings.set("unexpected_limit", "64M")?;
    /// assert!(settings.set("close_timeout", "soon").is_err());
    /// # Ok::<(), tagmq::SettingError>(())
    /// ```
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), SettingError> {
        let found = TABLE
            .iter()
            .find(|row| row.name.eq_ignore_ascii_case(name.trim()));
        let setting = found.ok_or_else(|| SettingError::Unknown { name: name.into() })?;
        let text = match setting.name {
            REPORT => value.into(),
            // Open MPI 5 hands on a file's values as variables, comments and all.
            _ => value_in_file(value).to_ascii_lowercase(),
        };
        let is_empty = text.trim_matches(is_padding).is_empty();
        if (setting.apply)(self, if is_empty { setting.default } else { &text }) {
            return Ok(());
        }
        Err(SettingError::Invalid {
            name: setting.name,
            value: value.into(),
            accepts: setting.accepts,
        })
    }
}

#[cfg(feature = "mtl")]
impl Settings {
    pub(crate) fn is_strict(&self) -> bool {
        self.strict.unwrap_or(self.check)
    }

    pub(crate) fn on_deadlock(&self) -> OnDeadlock {
        self.on_deadlock.unwrap_or(match self.check {
            true => OnDeadlock::Abort,
            false => OnDeadlock::Report,
        })
    }

    /// Whether every call is observed, from the start of the job.
    pub(crate) fn observes_calls(&self) -> bool {
        self.is_strict() || self.check || self.report.is_some()
    }
}

impl Default for Settings {
    fn default() -> Self {
        let mut settings = Self {
            transports: Transports::AutoExcept(Vec::new()),
            ofi_provider: None,
            psm_unit: None,
            psm_port: None,
            unexpected_limit: 0,
            single_copy: None,
            shortcut: false,
            collectives: false,
            connect_timeout: Duration::ZERO,
            close_timeout: None,
            stall_report: Duration::ZERO,
            on_stall: OnStall::Report,
            on_deadlock: None,
            strict: None,
            check: false,
            warn_unreceived: false,
            helper: false,
            progress_thread: false,
            wait: Wait::Auto,
            report: None,
            stats: false,
            verbose: 0,
        };
        for setting in &TABLE {
            settings
                .set(setting.name, setting.default)
                .expect("each default is valid");
        }
        settings
    }
}

/// What a line of a parameter file means. Open MPI leaves its quotes and its comment in the value.
pub fn value_in_file(value: &str) -> &str {
    let text = value.trim_start_matches(is_padding);
    let quoted = |quote| {
        let (inside, rest) = text.strip_prefix(quote)?.split_once(quote)?;
        let rest = rest.trim_start_matches(is_padding);
        (rest.is_empty() || rest.starts_with('#')).then_some(inside.trim_matches(is_padding))
    };
    quoted('"').or_else(|| quoted('\'')).unwrap_or_else(|| {
        let mut befores = text.match_indices('#').map(|(at, _)| &text[..at]);
        let before = befores.find(|it| it.is_empty() || it.ends_with(char::is_whitespace));
        before.unwrap_or(text).trim_matches(is_padding)
    })
}

fn is_padding(next: char) -> bool {
    next == ',' || next.is_whitespace()
}

fn names() -> String {
    TABLE.map(|setting| setting.name).join(", ")
}

fn store<T>(field: &mut T, parsed: Option<T>) -> bool {
    parsed.map(|value| *field = value).is_some()
}
