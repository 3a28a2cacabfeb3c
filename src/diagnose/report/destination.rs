//! The report's file.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{self, Path, PathBuf};
use std::process;

use serde::Serialize;

use super::merged::Report;
use super::{page, summary};

/// Raised when a field of the JSON goes or changes its meaning, but not when one is added.
const FORMAT_VERSION: u32 = 1;

/// A `Destination` is a file that has been found writable. Its name chooses the format.
#[derive(Debug)]
pub struct Destination(PathBuf);

impl Destination {
    /// Puts the job for `%j`, the user for `%u` and `%` for `%%`. Any other `%` stays.
    pub fn expand(name: &Path, job: &str, user: &str) -> PathBuf {
        let (mut rest, mut expanded) = (name.as_os_str().as_bytes(), Vec::new());
        while !rest.is_empty() {
            let (text, len) = match rest {
                [b'%', b'j', ..] => (job.as_bytes(), 2),
                [b'%', b'u', ..] => (user.as_bytes(), 2),
                [b'%', b'%', ..] => (&rest[..1], 2),
                _ => (&rest[..1], 1),
            };
            expanded.extend(text);
            rest = &rest[len..];
        }
        OsString::from_vec(expanded).into()
    }

    /// Makes sure, before any work is done, that the file can be written. It is left as it was.
    pub fn check(path: &Path) -> Result<Self, String> {
        let attempt = || {
            // The program may change its working directory.
            let path = path::absolute(path)?;
            let is_new = fs::symlink_metadata(&path).is_err();
            let mut options = File::options();
            options.append(true).create(true);
            options.custom_flags(libc::O_NONBLOCK).open(&path)?;
            if is_new {
                fs::remove_file(&path)?;
            }
            Ok(Self(path))
        };
        attempt().map_err(|error| complaint(path, &error))
    }

    /// Whether it is a pipe, a terminal, or a name such as `/dev/stdout` for whatever that is.
    pub fn is_stream(&self) -> bool {
        let is_device = self.0.starts_with("/dev") && self.0.is_symlink();
        is_device || fs::metadata(&self.0).is_ok_and(|it| !it.is_file())
    }

    pub fn write(&self, report: &Report) -> Result<(), String> {
        #[derive(Serialize)]
        struct Json<'report> {
            format_version: u32,
            summary: String,
            #[serde(flatten)]
            report: &'report Report,
        }
        let is_json = (self.0.extension()).is_some_and(|it| it.eq_ignore_ascii_case("json"));
        let text = match is_json {
            true => serde_json::to_string(&Json {
                format_version: FORMAT_VERSION,
                summary: summary::sentence(report),
                report,
            })
            .unwrap_or_default(),
            false => page::render(report),
        };
        let written = self.replace(&(text + "\n"));
        written.map_err(|error| complaint(&self.0, &error))
    }

    /// In one step, so that a job which is killed leaves no half of a report. That cannot be done
    /// for a link, a device, another user's file, or a file in a folder that is closed to us.
    fn replace(&self, text: &str) -> io::Result<()> {
        let old = fs::symlink_metadata(&self.0).ok();
        let user = rustix::process::geteuid().as_raw();
        let is_plain =
            (old.as_ref()).is_none_or(|it| it.is_file() && it.nlink() == 1 && it.uid() == user);
        let draft = self
            .0
            .with_file_name(format!(".tagmq-report-{}", process::id()));
        let Some(mut file) = is_plain.then(|| File::create_new(&draft).ok()).flatten() else {
            return fs::write(&self.0, text);
        };
        let _ = old.map(|old| file.set_permissions(old.permissions()));
        let written = file.write_all(text.as_bytes());
        let moved = written.and_then(|()| fs::rename(&draft, &self.0));
        moved.or_else(|_| fs::remove_file(&draft).and_then(|()| fs::write(&self.0, text)))
    }
}

fn complaint(path: &Path, error: &io::Error) -> String {
    format!("cannot write the report to {}: {error}", path.display())
}
