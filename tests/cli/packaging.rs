//! What the plugin and the program ask of the dynamic linker.

use tagmq::internals::settings::TABLE;

use crate::user::{PLUGIN, TAGMQ, User};

fn inspect_plugin(tool: &str) -> String {
    let user = User::new();
    let file = user.plugin_folder().join(PLUGIN);
    user.sh(&format!("{tool} '{}' 2>&1", file.display()))
        .passed()
}

#[test]
fn the_plugin_exports_only_its_ways_in() {
    let symbols = inspect_plugin("nm --dynamic --defined-only --format=just-symbols");
    let expected = "__asan_default_options\nmca_base_component_find\nmca_mtl_tagmq_component\n";
    assert_eq!(symbols, expected);
}

#[test]
fn the_plugin_leaves_no_symbol_undefined() {
    let report = inspect_plugin("ldd -r");
    assert!(report.contains("libc.so"), "{report}");
    assert!(!report.contains("libmpi"), "it must serve any: {report}");
    assert!(
        !report.contains("undefined") && !report.contains("not found"),
        "{report}"
    );
}

#[test]
fn the_plugin_stays_loaded_and_links_no_fabric_library() {
    let section = inspect_plugin("readelf --dynamic");
    assert!(section.contains("NODELETE"), "{section}");
    for library in ["libpsm", "libfabric", "libuc"] {
        assert!(!section.contains(library), "{section}");
    }
}

#[test]
fn the_program_starts_without_open_mpi_or_any_fabric_library() {
    let libraries = User::new().sh(&format!("ldd '{TAGMQ}'")).passed();
    assert!(libraries.contains("libc.so"), "{libraries}");
    for library in [
        "libmpi",
        "libopen-",
        "libpmix",
        "libpsm",
        "libfabric",
        "libuc",
    ] {
        assert!(!libraries.contains(library), "{libraries}");
    }
}

#[test]
fn ompi_info_lists_every_setting() {
    let script = r#"eval "$(tagmq env)"; ompi_info --parsable --param mtl tagmq --level 9"#;
    let listing = User::new().sh(script).passed();
    for setting in &TABLE {
        let line = format!(":mtl_tagmq_{}:value:{}\n", setting.name, setting.default);
        assert!(listing.contains(&line), "no {line:?} in {listing}");
    }
}
