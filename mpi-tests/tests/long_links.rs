//! Links that take long to test: a live rank whose probes fail, and spawning under other launchers.

use std::path::PathBuf;
use std::sync::LazyLock;

use rstest::rstest;
use tagmq_mpi_tests::{
    Job, Route, compile, has_conda, is_root, ranks_program, require, rig, succeeds, tagmq,
};

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| compile("network_faults", &[]));

fn assert_no_error(job: Job, case: &str) {
    let job = job.set("connect_timeout", "1");
    let outcome = job.start_program(&*PROGRAM, &[case]).finish();
    outcome.assert_says(&["no error"]);
    outcome.assert_never_says("has not answered");
}

#[rstest]
fn a_slow_link_that_takes_no_new_connection_loses_nobody(
    #[values(Route::TwoHosts, Route::TwoHostsUcx)] route: Route,
) {
    if require(succeeds(["nft", "--version"]), "nftables")
        && let Some(job) = Job::on(route)
    {
        assert_no_error(job, "congested");
    }
}

#[test]
fn probes_do_not_fill_a_stopped_ranks_port_in_a_range() {
    if let Some(job) = Job::on(Route::TwoHosts) {
        let job = job.before_each_rank(
            "echo 1 >/proc/sys/net/core/somaxconn; \
             export FI_TCP_PORT_LOW_RANGE=20000 FI_TCP_PORT_HIGH_RANGE=20100 \
                    FI_NET_PORT_LOW_RANGE=20000 FI_NET_PORT_HIGH_RANGE=20100",
        );
        assert_no_error(job, "stopped");
    }
}

/// Two parents on `host1` spawn onto `host2`. `script` runs on `host1`, with `$0` for tagmq.
fn assert_spawns(job: Job, script: &str) {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/c/spawn_elsewhere.c");
    let script = format!("mpicc '{source}' -o spawn; {script} -n 2 \"$PWD/spawn\" host2:2");
    let words = ["sh".into(), "-ec".into(), PathBuf::from(script), tagmq()];
    let outcome = job.start_command(words).finish();
    outcome.assert_succeeded().assert_says(&["all 4 ranks met"]);
    outcome.assert_never_says("tagmq:");
}

#[rstest]
fn a_job_on_one_host_spawns_onto_another_that_was_listed(#[values("ompi4", "ompi5")] name: &str) {
    if has_conda(name)
        && let Some(job) = Job::on(Route::TwoHosts)
    {
        let job = job.inside([rig("in-conda"), name.into()]);
        // Open MPI 5's launcher cannot survive such a spawn by itself.
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/c/mend_launcher.c");
        let mend = format!(
            "cc -shared -fPIC $(/usr/bin/pkg-config --cflags pmix) '{source}' -o mend.so
             export PRTE_MCA_prte_launch_agent=\"env LD_PRELOAD=$PWD/mend.so prted\"
             LD_PRELOAD=$PWD/mend.so"
        );
        let mend = if name == "ompi5" { &mend } else { "" };
        assert_spawns(job, &format!("{mend} \"$0\" run --host host1:2,host2:2"));
    }
}

#[test]
fn a_job_on_one_host_spawns_onto_another_of_its_allocation() {
    let has_slurm = succeeds(["sh", "-c", "command -v slurmctld slurmd munged"]);
    if require(
        is_root() && has_slurm,
        "root, and the packages that rigs/with-slurm names",
    ) && let Some(job) = Job::on(Route::TwoHosts)
    {
        let job = job.inside([rig("with-slurm"), "--both".into()]);
        assert_spawns(job, "salloc -N 2 --ntasks-per-node 2 \"$0\" run");
    }
}

#[test]
fn two_jobs_on_one_host_each_meet_through_a_name_server() {
    let script = r#"
        unset OMPI_MCA_orte_default_hostfile
        ompi-server --no-daemonize -r server &
        until [ -s server ]; do sleep 0.1; done
        run="$0 run --ompi-server file:$PWD/server -n 2 $1 port=$PWD/port"
        $run accept_another_job & first=$!
        on-host host2 env $(env | grep ^OMPI_ALLOW) $run connect_to_another_job && wait $first"#;
    if require(
        succeeds(["which", "ompi-server"]),
        "Open MPI 4.1's ompi-server",
    ) && let Some(job) = Job::on(Route::TwoHosts)
    {
        let words = [
            "sh".into(),
            "-c".into(),
            script.into(),
            tagmq(),
            ranks_program(),
        ];
        let outcome = job.limit(20).start_command(words).finish();
        outcome.assert_passed().assert_never_says("tagmq:");
    }
}
