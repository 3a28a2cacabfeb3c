//! What `/proc` says of this machine and its processes. Any of it may be hidden.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

/// Names the running kernel, so it is equal in all containers on one machine. Empty if unknown.
pub fn boot_id() -> String {
    let text = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    text.unwrap_or_default().trim().into()
}

/// The number of this thread's namespace of one `kind`, such as `net` or `pid`. 0 if unknown.
pub fn namespace(kind: &str) -> u64 {
    let number = |of| fs::metadata(format!("/proc/{of}/ns/{kind}")).map(|file| file.ino());
    // Kernels before 3.17 have only the process's.
    (number("thread-self").or_else(|_| number("self"))).unwrap_or(0)
}

/// The scheduler's view of a process, which is that of its first thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessState {
    /// It runs, or waits for something of its own.
    Running,
    /// A signal or a debugger holds it.
    Stopped,
    /// Its first thread has ended, but others may still run.
    Ending,
    /// No thread is left, or we cannot see it.
    Gone,
}

impl ProcessState {
    pub fn of(process: u32) -> Self {
        let stat = fs::read(format!("/proc/{process}/stat")).unwrap_or_default();
        Self::parse(&String::from_utf8_lossy(&stat)).unwrap_or(Self::Gone)
    }

    fn parse(stat: &str) -> Option<Self> {
        // The program's name comes first, and may hold any bytes.
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        let (state, threads) = (fields.next()?, fields.nth(16)?);
        Some(match (state, threads) {
            ("T" | "t", _) => Self::Stopped,
            ("Z" | "X", "0" | "1") => Self::Gone,
            ("Z" | "X", _) => Self::Ending,
            _ => Self::Running,
        })
    }
}

/// One mapping in this process's address space.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemoryMapping {
    pub addresses: Range<u64>,
    pub is_readable: bool,
    pub is_writable: bool,
    pub is_executable: bool,
    /// Where it starts in its file.
    pub offset: u64,
    /// A path, a label such as `[stack]`, or nothing. A replaced file is marked as deleted.
    pub name: String,
}

impl MemoryMapping {
    /// All of them, in the order of their addresses.
    pub fn all() -> Option<Vec<Self>> {
        // A file's name need not be text.
        let maps = fs::read("/proc/self/maps").ok()?;
        let maps = String::from_utf8_lossy(&maps);
        Some(maps.lines().filter_map(Self::parse).collect())
    }

    /// Reads one line of `/proc/self/maps`.
    pub fn parse(line: &str) -> Option<Self> {
        let number = |text| u64::from_str_radix(text, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let ((start, end), access) = (fields.next()?.split_once('-')?, fields.next()?);
        Some(Self {
            addresses: number(start)?..number(end)?,
            is_readable: access.contains('r'),
            is_writable: access.contains('w'),
            is_executable: access.contains('x'),
            offset: number(fields.next()?)?,
            name: fields.nth(2).unwrap_or_default().trim_start().into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_is_found_behind_any_name() {
        let state = |letter, threads| {
            ProcessState::parse(&format!(
                "7 (a) T (b) {letter} {}{threads} 0",
                "0 ".repeat(16)
            ))
        };
        assert_eq!(state('S', 3), Some(ProcessState::Running));
        assert_eq!(state('t', 3), Some(ProcessState::Stopped));
        assert_eq!(state('Z', 3), Some(ProcessState::Ending));
        assert_eq!(state('Z', 1), Some(ProcessState::Gone));
        assert_eq!(ProcessState::of(std::process::id()), ProcessState::Running);
    }

    #[test]
    fn a_mapping_keeps_the_spaces_in_its_name() {
        let mapping =
            MemoryMapping::parse("1000-3000 r-xp 0000a000 08:01 42    /a b/c.so").unwrap();
        assert_eq!(
            (mapping.addresses, mapping.offset),
            (0x1000..0x3000, 0xA000)
        );
        assert!(mapping.is_readable && !mapping.is_writable && mapping.is_executable);
        assert_eq!(mapping.name, "/a b/c.so");
    }
}
