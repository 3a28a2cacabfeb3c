//! Bindings and the C shim for the Open MPI whose `mpicc` is found.

use std::env;
use std::path::Path;
use std::process::Command;

use crate::Outcome;

/// Set for the nested build, the only one that exports the component and links libmpi.
pub const PLUGIN_BUILD: &str = "TAGMQ_PLUGIN_BUILD";

pub fn generate(out: &Path) -> Outcome {
    println!("cargo::rerun-if-env-changed=MPICC");
    println!("cargo::rerun-if-env-changed={PLUGIN_BUILD}");
    let version = version()?;
    let series_5 = version.starts_with("5.0.");
    if !series_5 && !version.starts_with("4.1.") {
        return Err(format!(
            "tagmq builds for Open MPI 4.1 and 5.0, but found {version}. \
             Set MPICC to the mpicc of one of those."
        )
        .into());
    }
    let library_folders = showme("libdirs")?;
    println!("cargo::rustc-env=TAGMQ_OMPI_VERSION={version}");
    println!(
        "cargo::rustc-env=TAGMQ_OMPI_LIBDIRS={}",
        library_folders.join(":")
    );

    let flags = compiler_flags(series_5)?;
    if series_5 {
        println!("cargo::rustc-cfg=ompi5");
    }
    if env::var_os(PLUGIN_BUILD).is_none() {
        return Ok(());
    }
    println!("cargo::rustc-cfg=plugin");
    bind(&flags, out)?;
    compile_shim(&flags, out)?;
    for folder in library_folders {
        println!("cargo::rustc-link-search=native={folder}");
    }
    // Both series call this one libmpi.so.40. It brings the others, whose names differ.
    println!("cargo::rustc-link-lib=mpi");
    // Thread-local destructors outlive Open MPI's dlclose.
    println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
    Ok(())
}

fn compiler_flags(series_5: bool) -> Result<Vec<String>, String> {
    let mut flags = Vec::new();
    for folder in showme("incdirs")? {
        let config = Path::new(&folder).join("mpi.h");
        if config.exists() {
            println!("cargo::rerun-if-changed={}", config.display());
        }
        flags.extend([
            format!("-isystem{folder}"),
            format!("-isystem{folder}/openmpi"),
        ]);
    }
    let internal = |flag: &String| Path::new(&flag["-isystem".len()..]).join("ompi/mca/mtl/mtl.h");
    if !flags.iter().any(|flag| internal(flag).exists()) {
        return Err("This Open MPI was installed without its internal headers (ompi/mca/mtl/mtl.h). \
                    Install Debian's libopenmpi-dev, or configure Open MPI with --with-devel-headers."
            .into());
    }
    if series_5 {
        flags.extend(words("pkg-config", &["--cflags", "pmix"]).unwrap_or_default());
        // Debian 13 does not install three headers that the others include.
        flags.push("-idirafterbindings/openmpi5".into());
    }
    if env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch == "x86_64") {
        // Open MPI's free lists use a 16-byte compare-and-swap.
        flags.push("-mcx16".into());
    }
    Ok(flags)
}

fn bind(flags: &[String], out: &Path) -> Outcome {
    bindgen::builder()
        .header("bindings/openmpi.h")
        .clang_args(flags)
        .allowlist_item("(tagmq|TAGMQ)_.*|mca_mtl_.*|MCA_(MTL|PML|BASE)_.*|CONVERTOR_.*")
        .allowlist_item("MPI_(ERR_.*|SUCCESS|ANY_.*)|OPAL_(SUCCESS|ERROR|ERR_.*|DATATYPE_FLAG_.*)")
        .allowlist_item("opal_(progress|progress_(un)?register|convertor_(un)?pack|uses_threads)")
        .allowlist_item("mca_base_component_p?var_register|OPAL_INFO_LVL_.*")
        .allowlist_item("OMPI_(M..OR_VERSION|RELEASE_VERSION|PROC_ENDPOINT_TAG_MTL|GROUP_SPARSE)")
        .allowlist_item("OMPI_COMM_GLOBAL_INDEX|OPAL_DATATYPE_(END_)?LOOP")
        .allowlist_item("opal_datatype_basicDatatypes")
        .allowlist_item("ompi_(communicator|group|proc|message)_t|PMPI_Get_library_version")
        .allowlist_item("mca_pml(_base_selected_component)?|ompi_request_(empty|null)")
        .allowlist_item("OPAL_(CUDA_SUPPORT|ENABLE_HETEROGENEOUS_SUPPORT)")
        .prepend_enum_name(false)
        .generate_comments(false)
        .derive_debug(false)
        .wrap_unsafe_ops(true)
        .generate()?
        .write_to_file(out.join("openmpi.rs"))?;
    Ok(())
}

fn compile_shim(flags: &[String], out: &Path) -> Outcome {
    cc::Build::new()
        .file("bindings/openmpi.c")
        .flags(flags)
        .flag("-fvisibility=hidden")
        // Unoptimised, Open MPI's unused inline functions leave undefined symbols.
        .opt_level(2)
        .try_compile("tagmq_openmpi")?;
    // The shim names symbols that the other series lacks. Unless they are weak, that series fails
    // to load the plugin, which then cannot say what is wrong.
    let objcopy = env::var("OBJCOPY").unwrap_or_else(|_| "objcopy".into());
    let shim = out.join("libtagmq_openmpi.a");
    words(&objcopy, &["--weaken", &shim.to_string_lossy()])
        .ok_or_else(|| format!("`{objcopy}` failed. Install binutils, or set OBJCOPY."))?;
    Ok(())
}

fn version() -> Result<String, String> {
    let words = showme("version")?;
    let number = words.iter().skip_while(|word| *word != "MPI").nth(1);
    number
        .cloned()
        .ok_or_else(|| format!("mpicc gave no Open MPI version: {}", words.join(" ")))
}

fn showme(what: &str) -> Result<Vec<String>, String> {
    let mpicc = env::var("MPICC").unwrap_or_else(|_| "mpicc".into());
    words(&mpicc, &[&format!("--showme:{what}")]).ok_or_else(|| {
        format!(
            "`{mpicc}` is missing or is not Open MPI's. Run `make` to install Open MPI, set MPICC, \
             or build the library alone with --no-default-features."
        )
    })
}

fn words(program: &str, arguments: &[&str]) -> Option<Vec<String>> {
    let output = Command::new(program).args(arguments).output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let words = text.split_whitespace().map(String::from).collect();
    output.status.success().then_some(words)
}
