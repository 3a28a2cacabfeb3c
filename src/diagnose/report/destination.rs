//! The report's file.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path, PathBuf};

use serde::Serialize;

use super::profile::Report;
use super::{page, summary};

/// Raised when a field of the JSON goes or changes its meaning, but not when one is added.
const FORMAT_VERSION: u32 = 1;

#[derive(Debug)]
pub struct Destination(PathBuf);

impl Destination {
    /// Makes sure, before the job runs, that the file can be written. It is left as it was.
    pub fn check(path: &Path) -> Result<Self, String> {
        let attempt = || {
            // The program may change its working directory.
            let path = path::absolute(path)?;
            let is_new = fs::symlink_metadata(&path).is_err();
            let mut options = File::options();
            options
                .append(true)
                .create(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(&path)?;
            if is_new {
                fs::remove_file(&path)?;
            }
            Ok(Self(path))
        };
        attempt().map_err(|error| complaint(path, &error))
    }

    pub fn write(&self, report: &Report) -> Result<(), String> {
        #[derive(Serialize)]
        struct Json<'report> {
            format_version: u32,
            summary: String,
            #[serde(flatten)]
            report: &'report Report,
        }
        let attempt = || {
            let mut file = BufWriter::new(File::create(&self.0)?);
            if self
                .0
                .extension()
                .is_some_and(|it| it.eq_ignore_ascii_case("json"))
            {
                let summary = summary::sentence(report);
                let json = Json {
                    format_version: FORMAT_VERSION,
                    summary,
                    report,
                };
                serde_json::to_writer(&mut file, &json)?;
            } else {
                file.write_all(page::render(report).as_bytes())?;
            }
            writeln!(file)?;
            file.flush()
        };
        attempt().map_err(|error| complaint(&self.0, &error))
    }
}

fn complaint(path: &Path, error: &io::Error) -> String {
    format!(
        "cannot write the report to {}: {error}; \
         set mtl_tagmq_report to a file that rank 0 can write",
        path.display()
    )
}
