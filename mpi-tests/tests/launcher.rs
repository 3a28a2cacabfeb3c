//! A rank under `tagmq run` has the values that it would have under plain mpirun.

use std::fs;

use rstest::rstest;
use tagmq_mpi_tests::{Job, Outcome, scratch_folder, succeeds, tagmq};

/// Runs a script in a new home that holds `c/layer.c`'s program, and some parameter files.
fn at_home(users_file: &str, script: &str) -> Outcome {
    let home = scratch_folder();
    let folder = home.path().display().to_string();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/c/layer.c");
    assert!(succeeds([
        "mpicc",
        source,
        "-o",
        &format!("{folder}/layer")
    ]));
    fs::create_dir(home.path().join(".openmpi")).unwrap();
    for (name, text) in [
        (".openmpi/mca-params.conf", users_file),
        ("first", "LIMIT = 11M\n"),
        ("second", "--mca LIMIT 22M\n"),
    ] {
        let text = text.replace("LIMIT", "mtl_tagmq_unexpected_limit");
        fs::write(home.path().join(name), text).unwrap();
    }
    let job = Job::local().env("HOME", &folder).env("TAGMQ", tagmq());
    job.start_command(["env", "-C", &folder, "sh", "-ec", script])
        .finish()
}

#[rstest]
#[case::block_comment("/*\nLIMIT = 1K\nmtl_tagmq_old = 1\n*/\n", "", "256M")]
#[case::line_comment("// LIMIT = 1K\n", "", "256M")]
#[case::byte_order_mark("\u{feff}# LIMIT = 1K\nLIMIT = 2M\n", "", "2M")]
#[case::windows_line_ends("# Ours\r\nLIMIT = 2M\r\n", "", "2M")]
#[case::a_bad_value_that_is_overridden("LIMIT = lots\n", "--tune second", "22M")]
#[case::two_tuning_files("LIMIT = 1M\n", "--tune first,second", "11M")]
#[case::another_list_of_files("LIMIT = 1M\n", "--mca mca_base_param_files $PWD/first", "11M")]
fn files_are_read_as_open_mpi_reads_them(
    #[case] users_file: &str,
    #[case] options: &str,
    #[case] limit: &str,
) {
    let script = format!(
        r#""$TAGMQ" run {options} -n 1 layer
           eval "$(HOME=$PWD/.openmpi "$TAGMQ" env)"; mpirun {options} -n 1 layer"#
    );
    let outcome = at_home(users_file, &script);
    let expected = format!("mtl=tagmq limit={limit}");
    assert_eq!(
        outcome.assert_succeeded().lines_with(&[&expected]),
        2,
        "{outcome}"
    );
}

#[test]
fn monitoring_prints_its_table() {
    let options = "--mca pml_monitoring_enable 2 --mca pml_monitoring_enable_output 1";
    let outcome = at_home("", &format!(r#""$TAGMQ" run {options} -n 2 layer"#));
    outcome
        .assert_succeeded()
        .assert_says(&["# POINT TO POINT"]);
    outcome.assert_says(&["pml=cm,monitoring mtl=tagmq"]);
}
