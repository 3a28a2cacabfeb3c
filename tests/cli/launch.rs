//! What `tagmq run` gives the ranks, and what it refuses.

use rstest::rstest;

use crate::user::{Outcome, TAGMQ, User, is_after_4};

const SHOW_LAYER: &str = "-n 1 printenv OMPI_MCA_pml OMPI_MCA_mtl";

#[rstest]
#[case::by_default("tagmq run")]
#[case::over_the_environment("OMPI_MCA_pml=ob1 OMPI_MCA_mtl=psm2 tagmq run")]
#[case::among_those_allowed("tagmq run --mca pml ^ucx -mca mtl psm2,tagmq")]
#[case::under_its_long_name("OMPI_MCA_ompi_pml=ob1 tagmq run -x OMPI_MCA_ompi_mtl=^ofi")]
#[case::among_those_exported("tagmq run -x OMPI_MCA_pml=ob1,cm")]
#[case::over_a_tuning_file("echo --mca pml ob1 >tuning; tagmq run --tune tuning")]
#[case::over_the_users_file("mkdir .openmpi; echo pml=ob1 >.openmpi/mca-params.conf; tagmq run")]
#[case::with_plain_mpirun(r#"eval "$(tagmq env)"; mpirun"#)]
fn the_layer_is_forced(#[case] launcher: &str) {
    let shown = User::new().sh(&format!("{launcher} {SHOW_LAYER}")).passed();
    assert_eq!(shown, "cm\ntagmq\n");
}

#[rstest]
#[case("tagmq run --mca pml ob1 -n 1 hostname", "pml to \"ob1\"")]
#[case("tagmq run -gmca pml ^cm -n 1 hostname", "pml to \"^cm\"")]
#[case(
    "tagmq run -n 1 hostname : -x OMPI_MCA_mtl=ofi -n 1 hostname",
    "mtl to \"ofi\""
)]
#[case(
    "echo -mca pml ob1 -n 1 hostname >apps; tagmq run --app apps",
    "apps sets pml"
)]
fn another_layer_is_refused(#[case] script: &str, #[case] cause: &str) {
    User::new().sh(script).refused(&[cause, "plain mpirun"]);
}

#[rstest]
#[case::in_the_environment(r#"OMPI_MCA_mca_base_component_path="/gone:$HOME/own" tagmq run"#)]
#[case::in_the_arguments(r#"tagmq run --mca mca_base_component_path "/gone:$HOME/own""#)]
fn the_users_component_path_follows_the_plugin(#[case] launcher: &str) {
    let user = User::new();
    let project = if is_after_4() { "opal_" } else { "" };
    let show = format!("-n 1 printenv OMPI_MCA_{project}mca_base_component_path");
    let path = user.sh(&format!("mkdir own; {launcher} {show}")).passed();
    let (ours, home) = (user.plugin_folder(), user.home());
    assert_eq!(
        path,
        format!("{}:{}/own:SYS_DEFAULT\n", ours.display(), home.display())
    );
}

/// Runs a script at a site whose own parameter file has these lines.
fn at_site(lines: &str, script: &str) -> Outcome {
    let user = User::new();
    user.write("etc/openmpi-mca-params.conf", lines);
    user.write("etc/openmpi-default-hostfile", "");
    user.sh(&format!(r#"export OPAL_SYSCONFDIR="$HOME/etc"; {script}"#))
}

#[rstest]
#[case::as_debian("osc = ^ucx,pt2pt\n", "", "^ucx")]
#[case::nothing_else_excluded("osc = ^pt2pt\n", "", "")]
#[case::a_site_that_relies_on_ucx("osc = ucx\n", "", "unset")]
#[case::a_site_with_no_choice("", "", "unset")]
#[case::the_users_variable("osc = ^pt2pt\n", "export OMPI_MCA_osc=sm;", "sm")]
#[case::the_users_file(
    "",
    "mkdir .openmpi; echo osc=^pt2pt >.openmpi/mca-params.conf;",
    "unset"
)]
fn only_a_sites_exclusion_of_pt2pt_is_lifted(
    #[case] site: &str,
    #[case] user: &str,
    #[case] osc: &str,
) {
    let show = format!(r#"{user} eval "$(tagmq env)"; printf %s "${{OMPI_MCA_osc-unset}}""#);
    let osc = if is_after_4() && osc != "sm" {
        "unset"
    } else {
        osc
    };
    assert_eq!(at_site(site, &show).passed(), osc);
}

#[test]
fn a_site_that_made_tagmq_its_default_hears_nothing() {
    let recipe =
        "opal_mca_base_component_path = SYS_DEFAULT:/usr/lib:USER_DEFAULT\npml = cm\nmtl = tagmq\n";
    let job = r#"tagmq run -n 1 true; eval "$(tagmq env)"; ompi_info --param mtl tagmq >/dev/null"#;
    let outcome = at_site(recipe, job);
    assert_eq!((outcome.status, &*outcome.stderr), (Some(0), ""));
}

#[rstest]
#[case::first("tagmq run --report 'run #3.html' -n 1")]
#[case::among_mpiruns("tagmq run -n 1 --report='run #3.html' --bind-to none")]
#[case::over_a_variable("tagmq run --mca mtl_tagmq_report old --report 'run #3.html' -n 1")]
#[case::as_a_variable("tagmq run --mca mtl_tagmq_report 'run #3.html' -n 1")]
#[case::in_a_file(
    r#"mkdir .openmpi; echo 'mtl_tagmq_report = "run #3.html" # ours' >.openmpi/mca-params.conf
       tagmq run -n 1"#
)]
fn a_reports_name_arrives_as_it_was_meant(#[case] launcher: &str) {
    let script =
        format!(r#"{launcher} sh -c 'echo "$OMPI_MCA_mtl_tagmq_report" "$@"' - --report x"#);
    assert_eq!(User::new().sh(&script).passed(), "run #3.html --report x\n");
}

/// mpirun 4.1 itself obeys a `--mca` wherever it stands.
#[test]
fn the_programs_arguments_are_its_own() {
    let arguments = "--mca pml ob1 --mca mtl_TAGMQ_stat 2 -x OMPI_MCA_mtl=^ofi";
    let job = format!(r#"tagmq run -n 1 sh -c 'echo $OMPI_MCA_pml "$@"' - {arguments}"#);
    assert_eq!(User::new().sh(&job).passed(), format!("cm {arguments}\n"));
}

#[test]
fn arguments_and_exit_status_pass_through() {
    let job = r#"tagmq run -host localhost -n 1 sh -c 'printf "[%s]" "$@"; exit 7' sh -h --help 'a b' -V"#;
    let outcome = User::new().sh(job);
    assert_eq!(
        (outcome.status, &*outcome.stdout),
        (Some(7), "[-h][--help][a b][-V]")
    );
}

#[rstest]
#[case("tagmq run --mca mtl_tagmq_transports smh -n 1 hostname", &["transports", "smh", "shm, psm2"])]
#[case("tagmq run -x OMPI_MCA_mtl_tagmq_stats=maybe -n 1 hostname", &["stats", "maybe", "0 or 1"])]
#[case("tagmq run --mca mtl_tagmq_transport shm -n 1 hostname", &["\"transport\"", "transports,"])]
#[case("tagmq run --mca tagmq_stats 1 -n 1 hostname", &["tagmq_stats", "start with mtl_tagmq_"])]
#[case("OMPI_MCA_mtl_tagmq_close_timeout=soon tagmq run hostname", &["close_timeout", "soon", "seconds"])]
#[case("OMPI_MCA_mtl_tagmq_stat=1 tagmq env", &["\"stat\"", "stats"])]
#[case("OMPI_MCA_mtl_tagmq_stats=2 tagmq info", &["stats", "\"2\""])]
#[case("tagmq bench --mca mtl_tagmq_unexpected_limit -1", &["unexpected_limit", "-1", "K, M or G"])]
#[case("tagmq run -n 1 --report -q hostname", &["--report has no value"])]
#[case("echo '-mca mtl_tagmq_stats ja' >t; tagmq run --tune t hostname", &["stats", "ja"])]
#[case("mkdir .openmpi; echo mtl_tagmq_x = 1 >.openmpi/mca-params.conf; tagmq env", &["mtl_tagmq_x"])]
fn a_bad_setting_stops_the_job(#[case] script: &str, #[case] parts: &[&str]) {
    User::new().sh(script).refused(parts);
}

#[rstest]
#[case("tagmq run --mca MTL_tagmq_Stats On")]
#[case("OMPI_MCA_mtl_tagmq_STATS=On tagmq run")]
fn a_settings_name_may_be_in_any_case(#[case] launcher: &str) {
    let script = format!("{launcher} -n 1 printenv OMPI_MCA_mtl_tagmq_stats");
    assert_eq!(User::new().sh(&script).passed(), "On\n");
}

#[rstest]
fn a_missing_mpirun_is_named(#[values("run hostname", "bench")] action: &str) {
    let outcome = User::new().sh(&format!("PATH=/gone '{TAGMQ}' {action}"));
    outcome.refused(&["mpirun was not found", "install Open MPI"]);
}

#[rstest]
#[case::another_series("echo 'mpirun (Open MPI) 4.0.7'", "from Open MPI 4.0.7")]
#[case::a_longer_number("echo 'mpirun (Open MPI) 4.10.1'", "from Open MPI 4.10.1")]
#[case::another_mpi("echo 'HYDRA build details:'", "HYDRA")]
#[case::broken("echo 'libopen-pal.so: no such file' >&2; exit 127", "libopen-pal.so")]
fn a_foreign_mpirun_is_refused(#[case] behaviour: &str, #[case] cause: &str) {
    let user = User::new();
    user.write("bin/mpirun", &format!("#!/bin/sh\n{behaviour}\n"));
    // A copy, as a file that this process has just written may still be busy.
    let script = r#"mkdir other; cp bin/mpirun other; PATH="$HOME/other:$PATH" tagmq run hostname"#;
    user.sh(script).refused(&[cause, "first in PATH"]);
}

#[rstest]
#[case::directly("cc main.c -Wl,--no-as-needed ./libmpi.so.12 -o program")]
#[case::through_a_library(
    "cc -shared empty.c -Wl,--no-as-needed,-rpath,. ./libmpi.so.12 -o libsolver.so
     cc main.c -Wl,--no-as-needed ./libsolver.so -o program"
)]
fn a_program_of_another_mpi_is_refused(#[case] link: &str, #[values("run", "srun")] action: &str) {
    let script = format!(
        "echo 'int main() {{}}' >main.c; touch empty.c
         cc -shared empty.c -Wl,-soname,libmpi.so.12 -o libmpi.so.12
         {link}; tagmq {action} -n 2 program"
    );
    let parts = ["program is linked with libmpi.so.12", "build it again"];
    User::new().sh(&script).refused(&parts);
}

#[test]
fn a_release_with_an_unknown_layout_is_refused() {
    let user = User::new();
    user.write("bin/mpirun", "#!/bin/sh\necho 'mpirun (Open MPI) 4.1.0'\n");
    let script = r#"mkdir other; cp bin/mpirun other; PATH="$HOME/other:$PATH" tagmq run hostname"#;
    user.sh(script)
        .refused(&["layout of Open MPI 4.1.0", "MPICC"]);
}
