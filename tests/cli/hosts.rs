//! What reaches the second host of a job, which inherits nothing.

use rstest::rstest;

use crate::user::{Outcome, REPOSITORY, TAGMQ, User, may_unshare};

const ON_HOST2: &str = "--bind-to none --host host2:2 -n 1";
const SHOW: &str = r#"echo "$FI_A|$UCX_B|$PSM2_C|$OWN|$OMPI_MCA_mtl""#;
const VARIABLES: &str = r#"export FI_A='a "b";$c' UCX_B=2 PSM2_C=3 OWN=4 SECRET=5"#;

fn on_two_hosts(user: &User, script: &str) -> Outcome {
    user.write("show", SHOW);
    let rig = format!("{REPOSITORY}/rigs/two-hosts");
    user.sh_inside(&[rig], &format!("{VARIABLES}; {script}"))
}

#[rstest]
#[case::alone("tagmq run", "2|3|")]
#[case::beside_an_export("tagmq run -x OWN", "2|3|4")]
#[case::below_an_export("tagmq run -x UCX_B=9", "9|3|")]
#[case::beside_a_list("OMPI_MCA_mca_base_env_list=OWN tagmq run", "2|3|4")]
#[case::below_a_list("OMPI_MCA_mca_base_env_list='OWN;UCX_B=9;FI_A' tagmq run", "9|3|4")]
#[case::below_a_tuning_file("echo -x UCX_B=9 >tuning; tagmq run --tune tuning", "9|3|")]
#[case::beside_a_list_argument("tagmq run --mca mca_base_env_list OWN", "2|3|4")]
#[case::beside_a_tuning_file("echo -x OWN >tuning; tagmq run --tune tuning", "2|3|4")]
#[case::beside_a_list_in_a_file(
    "mkdir .openmpi; echo mca_base_env_list=OWN >.openmpi/mca-params.conf; tagmq run",
    "2|3|4"
)]
fn fabric_variables_travel(#[case] launcher: &str, #[case] middle: &str) {
    if may_unshare() {
        let shown = on_two_hosts(&User::new(), &format!("{launcher} {ON_HOST2} sh show"));
        assert_eq!(shown.passed(), format!("a \"b\";$c|{middle}|tagmq\n"));
    }
}

#[rstest]
#[case::in_arguments("tagmq run --bind-to none --host host2:2 -n 1 sh show : -n 1 sh show")]
#[case::in_a_file("echo --host host2:2 -n 2 sh show >apps; tagmq run --bind-to none --app apps")]
fn every_app_context_gets_them(#[case] script: &str) {
    if may_unshare() {
        let shown = on_two_hosts(&User::new(), script).sorted_lines();
        assert_eq!(shown, ["a \"b\";$c|2|3||tagmq"; 2]);
    }
}

#[test]
fn settings_travel_and_other_variables_stay() {
    if !may_unshare() {
        return;
    }
    let script = format!(
        "export HOME=/dev/shm OMPI_MCA_mtl_tagmq_stats=1
         mkdir ~/.openmpi; echo mtl_tagmq_close_timeout = 2 >~/.openmpi/mca-params.conf
         tagmq run --mca mtl_tagmq_verbose 3 {ON_HOST2} env | grep -e ^OMPI_MCA_mtl_tagmq -e ^SECRET"
    );
    let expected = ["close_timeout=2", "stats=1", "verbose=3"];
    let expected = expected.map(|setting| format!("OMPI_MCA_mtl_tagmq_{setting}"));
    assert_eq!(on_two_hosts(&User::new(), &script).sorted_lines(), expected);
}

#[test]
fn a_host_that_cannot_see_the_plugin_unpacks_its_own() {
    if !may_unshare() {
        return;
    }
    let user = User::new();
    let script = format!(
        r#"export XDG_CACHE_HOME="/dev/shm/own cache"; cp '{TAGMQ}' .
           ./tagmq run {ON_HOST2} sh -c 'cksum /dev/shm/own*/*/*/*'
           cksum /dev/shm/own*/*/*/*"#
    );
    let sums = on_two_hosts(&user, &script).sorted_lines();
    assert!(sums.len() == 2 && sums[0] == sums[1], "{sums:?}");
}

#[test]
fn a_host_needs_only_the_plugin_or_the_program() {
    if !may_unshare() {
        return;
    }
    let job = format!("cp '{TAGMQ}' /dev/shm; /dev/shm/tagmq run {ON_HOST2} hostname");
    assert_eq!(on_two_hosts(&User::new(), &job).passed(), "host2\n");
    let outcome = on_two_hosts(
        &User::new(),
        &format!("export XDG_CACHE_HOME=/dev/shm; {job}"),
    );
    outcome.refused(&["host2 cannot see the plugin in /dev/shm/", "XDG_CACHE_HOME"]);
}

/// Each host has its own /dev/shm. There, user 1 has made what the first host is about to name.
#[rstest]
#[case::their_store("./tagmq", "chown -R 1 /dev/shm/*", "another user's folder")]
#[case::without_the_program(
    "/dev/shm/tagmq",
    "chown -R 1 /dev/shm/*",
    "others can change /dev/shm/tagmq-0"
)]
#[case::a_stray_file("/dev/shm/tagmq", "touch $FOLDER/mca_coll_x.so", "it has other files")]
#[case::their_program(
    "/dev/shm/tagmq",
    "rm -r $FOLDER; printf '#!/bin/sh\necho ran' >/dev/shm/tagmq; chmod 755 /dev/shm/tagmq; chown 1 /dev/shm/tagmq",
    "cannot see the plugin"
)]
fn a_host_loads_nothing_that_others_could_change(
    #[case] program: &str,
    #[case] change: &str,
    #[case] cause: &str,
) {
    if !may_unshare() {
        return;
    }
    let user = User::new();
    let prepare = "FOLDER=/dev/shm/tagmq-0/$1; mkdir -p $FOLDER; tagmq print-plugin >$FOLDER/mca_mtl_tagmq.so";
    user.write("prepare", &format!("{prepare}; {change}"));
    let script = format!(
        "on-host host2 sh '~/prepare' {digest}; cp '{TAGMQ}' .; cp tagmq /dev/shm
         XDG_CACHE_HOME=/dev/shm {program} run {ON_HOST2} hostname",
        digest = env!("TAGMQ_PLUGIN_DIGEST"),
    );
    on_two_hosts(&user, &script).refused(&["the host host2", cause, "XDG_CACHE_HOME"]);
}
