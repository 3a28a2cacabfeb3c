//! Builds the test programs that are written in C.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::{NamedTempFile, TempPath};

use crate::machine::{ranks_program, rig};

/// Compiles `c/NAME.c` with `mpicc`, and returns the program's path.
pub fn compile(name: &str, flags: &[&str]) -> PathBuf {
    compile_with(Command::new("mpicc"), name, flags, &flags.concat())
}

/// The same for a library to preload. The linker splits its list at spaces, so this is a copy in /tmp.
pub fn compile_preload(name: &str) -> TempPath {
    let copy = NamedTempFile::with_prefix_in("tagmq-test-", "/tmp").expect("/tmp is writable");
    fs::copy(compile(name, &["-shared", "-fPIC"]), &copy).expect("/tmp has room");
    copy.into_temp_path()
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
    // Other tests may be running the last copy, or compiling one, so it is replaced by a rename.
    let draft = program.with_extension(fastrand::u64(..).to_string());
    mpicc.args(["-g", "-pthread", "-I"]).arg(rig(""));
    mpicc.arg(source).args(flags).arg("-o").arg(&draft);
    assert!(mpicc.status().expect("mpicc is installed").success());
    fs::rename(draft, &program).expect("the folder is the build's own");
    program
}
