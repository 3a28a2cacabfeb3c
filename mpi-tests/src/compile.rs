//! Builds the test programs that are written in C.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::machine::{ranks_program, rig};

/// Compiles `c/NAME.c` with `mpicc`, and returns the program's path.
pub fn compile(name: &str, flags: &[&str]) -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("c/{name}.c"));
    let program = ranks_program().with_file_name(format!("c-{name}{}", flags.concat()));
    // Tests in other processes may be running the last copy, so it is replaced by a rename.
    let draft = program.with_extension(std::process::id().to_string());
    let mut mpicc = Command::new("mpicc");
    mpicc.args(["-g", "-pthread", "-I"]).arg(rig(""));
    mpicc.arg(source).args(flags).arg("-o").arg(&draft);
    assert!(mpicc.status().expect("mpicc is installed").success());
    fs::rename(draft, &program).expect("the folder is the build's own");
    program
}
