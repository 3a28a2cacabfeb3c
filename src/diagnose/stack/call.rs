//! A call of MPI, as a rank finds it and as the user reads it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A `Call` says which MPI function a thread is in, and how the program got there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Call {
    /// Such as `MPI_Recv`. It is the one that the program called, not one that MPI made of it.
    pub name: Option<String>,
    /// The program's compiled frames, innermost first. Those of a Python interpreter are left out.
    pub callers: Vec<Site>,
    /// Python's frames, innermost first.
    pub script: Vec<Frame>,
    /// Python is exiting, so the script has ended and has no frames left.
    pub is_after_script: bool,
    /// The exported functions of MPI's library that are under way. They are not sent to others.
    #[serde(skip)]
    pub internals: Vec<String>,
    /// The function by which Open MPI itself was entered, whatever wraps it. Nor is this sent.
    #[serde(skip)]
    pub entered: Option<String>,
}

/// A `Site` is an instruction, as an offset in a file.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site {
    pub object: String,
    pub offset: u64,
}

/// A `Frame` is a place in the program. It prints as `halo.c:13 in exchange`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    /// The source file if the line is known, and otherwise the program or library.
    pub file: String,
    pub line: Option<u32>,
    pub function: Option<String>,
}

impl Frame {
    /// The short form: `halo.c:13`, or else the same as the long one.
    pub fn place(&self) -> String {
        let file = file_name(&self.file);
        match (self.line, &self.function) {
            (Some(line), _) => format!("{file}:{line}"),
            (None, Some(function)) => format!("{function} in {file}"),
            (None, None) => file.into(),
        }
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.line, &self.function) {
            (Some(_), Some(function)) => write!(formatter, "{} in {function}", self.place()),
            _ => formatter.write_str(&self.place()),
        }
    }
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Whether the path is that of a shared library whose name begins in one of these ways.
pub fn is_library(path: &str, starts: &[&str]) -> bool {
    let name = file_name(path);
    name.contains(".so") && starts.iter().any(|start| name.starts_with(start))
}
