//! Bindings for the fabric libraries. One whose headers are missing is left out.

use std::path::Path;

use crate::Outcome;

struct Fabric {
    /// Names `bindings/NAME.h`, `NAME.rs` in the output folder and `cfg(has_NAME)`.
    name: &'static str,
    /// The C names to keep.
    items: &'static str,
    /// Functions become the fields of a table of this name, filled at run time.
    table: &'static str,
}

const FABRICS: [Fabric; 4] = [
    Fabric {
        name: "psm2",
        items: "(psm2|PSM2)_.*",
        table: "Psm2",
    },
    Fabric {
        name: "psm",
        items: "(psm|PSM)_.*",
        table: "Psm",
    },
    Fabric {
        name: "ofi",
        items: "(fi|fid|FI)_.*",
        table: "Fabric",
    },
    Fabric {
        name: "ucx",
        items: "(ucp|UCP|UCS)_.*|ucm_global_opts|ucs_(status_string|log_push_handler)",
        table: "Ucp",
    },
];

pub fn generate(out: &Path) -> Outcome {
    for Fabric { name, items, table } in FABRICS {
        println!("cargo::rustc-check-cfg=cfg(has_{name})");
        let header = format!("bindings/{name}.h");
        if !is_installed(&header) {
            continue;
        }
        bindgen::builder()
            .header(header)
            .allowlist_item(items)
            .dynamic_library_name(table)
            .prepend_enum_name(false)
            .generate_comments(false)
            .derive_default(true)
            .layout_tests(false)
            .wrap_unsafe_ops(true)
            .generate()?
            .write_to_file(out.join(format!("{name}.rs")))?;
        println!("cargo::rustc-cfg=has_{name}");
    }
    Ok(())
}

fn is_installed(header: &str) -> bool {
    let mut compiler = cc::Build::new().get_compiler().to_command();
    let result = compiler.args(["-E", header]).output();
    result.is_ok_and(|output| output.status.success())
}
