//! Builds the test programs that are written in C.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::machine::{ranks_program, rig};

/// Compiles `c/NAME.c` with `mpicc`, and returns the program's path.
pub fn compile(name: &str, flags: &[&str]) -> PathBuf {
    compile_with(Command::new("mpicc"), name, flags, &flags.concat())
}

/// The same with one of conda-forge's Open MPIs, for calls that Debian's lacks.
pub fn compile_in_conda(version: &str, name: &str) -> PathBuf {
    let mut mpicc = Command::new(rig("in-conda"));
    mpicc.args([version, "mpicc"]);
    compile_with(mpicc, name, &[], &version.replace('.', "-"))
}

fn compile_with(mut mpicc: Command, name: &str, flags: &[&str], suffix: &str) -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("c/{name}.c"));
    let program = ranks_program().with_file_name(format!("c-{name}{suffix}"));
    // Tests in other processes may be running the last copy, so it is replaced by a rename.
    let draft = program.with_extension(std::process::id().to_string());
    mpicc.args(["-g", "-pthread", "-I"]).arg(rig(""));
    mpicc.arg(source).args(flags).arg("-o").arg(&draft);
    assert!(mpicc.status().expect("mpicc is installed").success());
    fs::rename(draft, &program).expect("the folder is the build's own");
    program
}
