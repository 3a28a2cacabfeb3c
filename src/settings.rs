//! The one table of settings. It drives MCA registration, `tagmq info` and the Rust API.

use std::time::Duration;

use crate::kind::Kind;

/// How tagmq behaves. Start from the default and change it with [`Settings::set`].
#[derive(Clone, Debug)]
pub struct Settings {
    /// `None` leaves the choice to tagmq.
    pub(crate) transports: Option<Vec<Kind>>,
    pub(crate) ofi_provider: Option<String>,
    pub(crate) psm_unit: Option<u32>,
    pub(crate) psm_port: Option<u32>,
    pub(crate) unexpected_limit: usize,
    /// `None` chooses by timing.
    pub(crate) single_copy: Option<bool>,
    pub(crate) shortcut: bool,
    pub(crate) connect_timeout: Duration,
    pub(crate) close_timeout: Duration,
    pub(crate) stall_report: Duration,
    pub(crate) progress_thread: bool,
    pub(crate) stats: bool,
    pub(crate) verbose: u32,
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
    apply: fn(&mut Settings, &str) -> Option<()>,
}

const SECONDS: &str = "a number of seconds, such as 5 or 0.5";
const SWITCH: &str = "0 or 1 (also off, on, false, true, no, yes)";

pub const TABLE: [Setting; 13] = [
    Setting {
        name: "transports",
        default: "auto",
        accepts: "auto, or a list from shm, psm2, psm, ofi, ucx",
        meaning: "The transports allowed. Without shm, local peers use the named one too.",
        apply: |to, text| or_auto(text, transports).map(|value| to.transports = value),
    },
    Setting {
        name: "ofi_provider",
        default: "auto",
        accepts: "auto, or one core provider, such as net, tcp, udp, verbs, efa or gni",
        meaning: "The libfabric provider. tagmq adds ofi_rxm or ofi_rxd where needed.",
        apply: |to, text| or_auto(text, provider).map(|value| to.ofi_provider = value),
    },
    Setting {
        name: "psm_unit",
        default: "auto",
        accepts: "auto, or an adapter's number, from 0",
        meaning: "The PSM2 or PSM adapter. By default local ranks take them in turn.",
        apply: |to, text| or_auto(text, small_number).map(|value| to.psm_unit = value),
    },
    Setting {
        name: "psm_port",
        default: "auto",
        accepts: "auto, or a port's number, from 1",
        meaning: "The port of the PSM2 or PSM adapter. By default the library chooses.",
        apply: |to, text| {
            let port = |text: &str| small_number(text).filter(|&port| port > 0);
            or_auto(text, port).map(|value| to.psm_port = value)
        },
    },
    Setting {
        name: "unexpected_limit",
        default: "256M",
        accepts: "a number of bytes, with an optional K, M or G",
        meaning: "Bytes of unmatched payload that a rank will hold.",
        apply: |to, text| size(text).map(|value| to.unexpected_limit = value),
    },
    Setting {
        name: "single_copy",
        default: "auto",
        accepts: "auto, on or off",
        meaning: "Cross-process copies of large messages. auto uses them where they prove faster.",
        apply: |to, text| or_auto(text, switch).map(|value| to.single_copy = value),
    },
    Setting {
        name: "shortcut",
        default: "1",
        accepts: SWITCH,
        meaning: "Take contiguous messages before Open MPI's pml/cm builds its own request for them.",
        apply: |to, text| switch(text).map(|value| to.shortcut = value),
    },
    Setting {
        name: "connect_timeout",
        default: "30",
        accepts: "a number of seconds above 0, such as 30 or 0.5",
        meaning: "Seconds before a peer that the network cannot reach becomes an error.",
        apply: |to, text| {
            let timeout = seconds(text).filter(|timeout| !timeout.is_zero());
            timeout.map(|value| to.connect_timeout = value)
        },
    },
    Setting {
        name: "close_timeout",
        default: "5",
        accepts: SECONDS,
        meaning: "Seconds of graceful closing before force; 0 forces at once.",
        apply: |to, text| seconds(text).map(|value| to.close_timeout = value),
    },
    Setting {
        name: "stall_report",
        default: "0",
        accepts: SECONDS,
        meaning: "Seconds without progress after which a rank prints what it waits for; 0 is off.",
        apply: |to, text| seconds(text).map(|value| to.stall_report = value),
    },
    Setting {
        name: "progress_thread",
        default: "0",
        accepts: SWITCH,
        meaning: "Move data while the program computes.",
        apply: |to, text| switch(text).map(|value| to.progress_thread = value),
    },
    Setting {
        name: "stats",
        default: "0",
        accepts: SWITCH,
        meaning: "Print counters at finalize.",
        apply: |to, text| switch(text).map(|value| to.stats = value),
    },
    Setting {
        name: "verbose",
        default: "0",
        accepts: "0 (silent), 1 (routes), 2 (details) or more (everything)",
        meaning: "Log to standard error.",
        apply: |to, text| {
            let level = small_number(text).or_else(|| switch(text).map(u32::from));
            level.map(|value| to.verbose = value)
        },
    },
];

impl Settings {
    /// Changes one setting. Letter case, spaces and a trailing comma make no difference.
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
        let text = value.to_ascii_lowercase();
        let text = text.trim_matches(|c: char| c == ',' || c.is_whitespace());
        (setting.apply)(self, text).ok_or_else(|| SettingError::Invalid {
            name: setting.name,
            value: value.into(),
            accepts: setting.accepts,
        })
    }
}

impl Default for Settings {
    fn default() -> Self {
        let mut settings = Self {
            transports: None,
            ofi_provider: None,
            psm_unit: None,
            psm_port: None,
            unexpected_limit: 0,
            single_copy: None,
            shortcut: false,
            connect_timeout: Duration::ZERO,
            close_timeout: Duration::ZERO,
            stall_report: Duration::ZERO,
            progress_thread: false,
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

fn names() -> String {
    TABLE.map(|setting| setting.name).join(", ")
}

fn or_auto<T>(text: &str, parse: impl Fn(&str) -> Option<T>) -> Option<Option<T>> {
    match text {
        "auto" => Some(None),
        _ => parse(text).map(Some),
    }
}

fn transports(text: &str) -> Option<Vec<Kind>> {
    let mut kinds = Vec::new();
    let names = text.split(|c: char| c == ',' || c.is_whitespace());
    for name in names.filter(|name| !name.is_empty()) {
        let kind = Kind::ALL.into_iter().find(|kind| kind.name() == name)?;
        if !kinds.contains(&kind) {
            kinds.push(kind);
        }
    }
    (!kinds.is_empty()).then_some(kinds)
}

fn provider(text: &str) -> Option<String> {
    let is_name = text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    (is_name && !text.is_empty()).then(|| text.into())
}

fn small_number(text: &str) -> Option<u32> {
    text.parse::<u16>().ok().map(u32::from)
}

fn size(text: &str) -> Option<usize> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit: u64 = match &text[digits.len()..] {
        "" | "b" => 1,
        "k" | "kb" | "kib" => 1 << 10,
        "m" | "mb" | "mib" => 1 << 20,
        "g" | "gb" | "gib" => 1 << 30,
        _ => return None,
    };
    let bytes = decimal(digits)? * unit as f64;
    (bytes < (isize::MAX / 2) as f64).then_some(bytes as usize)
}

fn seconds(text: &str) -> Option<Duration> {
    // The bound keeps `Instant + Duration` from overflowing.
    let seconds = decimal(text.strip_suffix('s').unwrap_or(text)).filter(|&value| value <= 1e10)?;
    Duration::try_from_secs_f64(seconds).ok()
}

fn decimal(text: &str) -> Option<f64> {
    let text = text.trim();
    let is_plain = text.chars().all(|c| c.is_ascii_digit() || c == '.');
    text.parse().ok().filter(|_| is_plain)
}

fn switch(text: &str) -> Option<bool> {
    match text {
        "1" | "on" | "true" | "yes" => Some(true),
        "0" | "off" | "false" | "no" => Some(false),
        _ => None,
    }
}
