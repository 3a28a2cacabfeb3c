//! Reads the values of settings. Each function gives `None` for text that it does not accept.

use std::time::Duration;

use super::{Kind, OnDeadlock, OnStall, Transports, Wait};

pub(super) fn or_auto<T>(text: &str, parse: impl Fn(&str) -> Option<T>) -> Option<Option<T>> {
    match text {
        "auto" => Some(None),
        _ => parse(text).map(Some),
    }
}

pub(super) fn transports(text: &str) -> Option<Transports> {
    match text.strip_prefix('^') {
        None if text == "auto" => Some(Transports::AutoExcept(Vec::new())),
        None => kinds(text).map(Transports::Only),
        Some(list) => {
            let excluded = kinds(list).filter(|kinds| kinds.len() < Kind::ALL.len());
            excluded.map(Transports::AutoExcept)
        }
    }
}

fn kinds(list: &str) -> Option<Vec<Kind>> {
    let mut kinds = Vec::new();
    let names = list.split(|c: char| c == ',' || c.is_whitespace());
    for name in names.filter(|name| !name.is_empty()) {
        let kind = Kind::ALL.into_iter().find(|kind| kind.name() == name)?;
        if !kinds.contains(&kind) {
            kinds.push(kind);
        }
    }
    (!kinds.is_empty()).then_some(kinds)
}

/// `fi_info` prints a core provider together with the one that makes it reliable.
pub(super) fn provider(text: &str) -> Option<String> {
    let core = match text.split_once(';') {
        Some((core, "ofi_rxm" | "ofi_rxd")) => core,
        _ => text,
    };
    let is_name = core.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    (is_name && !core.is_empty()).then(|| core.into())
}

pub(super) fn wait(text: &str) -> Option<Wait> {
    match text {
        "auto" => Some(Wait::Auto),
        "spin" => Some(Wait::Spin),
        "sleep" => Some(Wait::Sleep),
        _ => None,
    }
}

pub(super) fn on_stall(text: &str) -> Option<OnStall> {
    match text {
        "report" => Some(OnStall::Report),
        "abort" => Some(OnStall::Abort),
        _ => None,
    }
}

pub(super) fn on_deadlock(text: &str) -> Option<OnDeadlock> {
    match text {
        "report" => Some(OnDeadlock::Report),
        "abort" => Some(OnDeadlock::Abort),
        "ignore" => Some(OnDeadlock::Ignore),
        _ => None,
    }
}

pub(super) fn small_number(text: &str) -> Option<u32> {
    text.parse::<u16>().ok().map(u32::from)
}

pub(super) fn size(text: &str) -> Option<usize> {
    // The parser wants a digit before the point.
    let is_fraction = matches!(text.as_bytes(), [b'.', b'0'..=b'9', ..]);
    let text = format!("{}{text}", if is_fraction { "0" } else { "" });
    let bytes = parse_size::Config::new().with_binary().parse_size(text);
    // The bound leaves room to add sizes up.
    let bytes = usize::try_from(bytes.ok()?).ok();
    bytes.filter(|&bytes| bytes < usize::MAX / 4)
}

pub(super) fn seconds(text: &str) -> Option<Duration> {
    use fundu::TimeUnit::{Hour, MicroSecond, MilliSecond, Minute, Second};
    let parser = fundu::DurationParser::builder()
        .time_units(&[MicroSecond, MilliSecond, Second, Minute, Hour])
        .allow_time_unit_delimiter()
        .build();
    let time = Duration::try_from(parser.parse(text).ok()?).ok();
    // The bound keeps `Instant + Duration` from overflowing.
    time.filter(|time| time.as_secs() <= 10_000_000_000)
}

pub(super) fn switch(text: &str) -> Option<bool> {
    match text {
        "1" | "on" | "true" | "yes" | "enabled" => Some(true),
        "0" | "off" | "false" | "no" | "disabled" => Some(false),
        _ => None,
    }
}
