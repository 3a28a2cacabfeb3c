//! A layout of the site's own, from the headers of the Open MPI that `MPICC` names.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Outcome;
use crate::releases::Stored;

const GENERATOR: &str = "bindings/generate/Cargo.toml";

pub struct Site {
    series: u32,
    folders: Vec<PathBuf>,
}

/// Many shells set `MPICC` for other builds, so one that cannot serve is only warned of.
pub fn find() -> Outcome<Option<Site>> {
    println!("cargo::rerun-if-env-changed=MPICC");
    let Some(mpicc) = env::var("MPICC").ok().filter(|mpicc| !mpicc.is_empty()) else {
        return Ok(None);
    };
    let pass_over = |why: &str| {
        println!("cargo::warning=MPICC={mpicc} {why}, so tagmq has only its stored layouts");
        Ok(None)
    };
    let version = words(&mpicc, &["--showme:version"]).into_iter();
    let Some(version) = version.skip_while(|word| word != "MPI").nth(1) else {
        return pass_over("is not Open MPI's");
    };
    let Some(series) = Stored::of_series(&version).map(|row| row.series[0]) else {
        return pass_over("is of no series of Open MPI that tagmq serves");
    };
    let mut folders = words(&mpicc, &["--showme:incdirs"]);
    let has_header = |folder: &String| {
        let header = |below| Path::new(folder).join(below).join("ompi/mca/mtl/mtl.h");
        header("").exists() || header("openmpi").exists()
    };
    if !folders.iter().any(has_header) {
        return pass_over("has no internal headers (configure it --with-devel-headers)");
    }
    if !Path::new(GENERATOR).exists() {
        return pass_over("needs a build from the repository, not from a packaged crate");
    }
    if series >= 5 {
        let flags = words("pkg-config", &["--cflags-only-I", "pmix"]);
        folders.extend(
            flags
                .iter()
                .map(|flag| flag.trim_start_matches("-I").into()),
        );
    }
    let folders = Vec::from_iter(folders.into_iter().map(PathBuf::from));
    for header in folders.iter().map(|folder| folder.join("mpi.h")) {
        if header.exists() {
            println!("cargo::rerun-if-changed={}", header.display());
        }
    }
    println!("cargo::rustc-env=TAGMQ_SITE_VERSION={version}");
    Ok(Some(Site { series, folders }))
}

impl Site {
    /// The generator is a package of its own, so that other builds need not compile bindgen.
    pub fn bind(&self, out: &Path) -> Outcome {
        let status = Command::new(env::var("CARGO")?)
            .args(["run", "--quiet", "--locked"])
            .args(["--manifest-path", GENERATOR, "--", "site"])
            .arg(out.join("openmpi.rs"))
            .args(&self.folders)
            .env("CARGO_TARGET_DIR", out.join("generate"))
            .env("CARGO_BUILD_BUILD_DIR", out.join("generate"))
            .env_remove("CARGO_BUILD_TARGET")
            .env_remove("CARGO_ENCODED_RUSTFLAGS")
            .env_remove("RUSTC_WORKSPACE_WRAPPER")
            .status()?;
        if !status.success() {
            return Err(
                "The headers of the Open MPI that MPICC names could not be read. That \
                        needs libclang (Debian: libclang-dev). Install it, or unset MPICC to use \
                        the stored layouts."
                    .into(),
            );
        }
        println!("cargo::rustc-cfg=site");
        println!("cargo::rustc-cfg=site=\"{}\"", self.series);
        Ok(())
    }
}

/// None if the program fails.
fn words(program: &str, arguments: &[&str]) -> Vec<String> {
    let output = Command::new(program).args(arguments).output();
    let output = output.ok().filter(|output| output.status.success());
    let text = output.map(|output| output.stdout).unwrap_or_default();
    (String::from_utf8_lossy(&text).split_whitespace())
        .map(String::from)
        .collect()
}
