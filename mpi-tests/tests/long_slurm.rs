//! `tagmq srun` on the two nodes of `rigs/with-slurm`.

use rstest::rstest;
use tagmq_mpi_tests::{Job, Outcome, is_root, require, rig, scratch_folder, succeeds, tagmq};

/// Runs a script with `tagmq` on the path, in a new home that holds `c/layer.c`'s program.
fn on_cluster(script: &str) -> Option<Outcome> {
    let has_slurm = succeeds(["sh", "-c", "command -v slurmctld slurmd munged"]);
    if !require(
        is_root() && has_slurm,
        "root, and the packages that rigs/with-slurm names",
    ) {
        return None;
    }
    let home = scratch_folder();
    let folder = home.path().display().to_string();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/c/layer.c");
    assert!(succeeds([
        "mpicc",
        source,
        "-o",
        &format!("{folder}/layer")
    ]));
    let programs = tagmq().parent()?.display().to_string();
    let script = format!("cd; PATH='{programs}':$PATH; {script}");
    let job = Job::local().env("HOME", &folder).limit(120);
    let job = job.inside([
        "env",
        "-u",
        "FI_NET_IFACE",
        "-u",
        "FI_TCP_IFACE",
        "-u",
        "FI_UDP_IFACE",
    ]);
    let job = job.inside(["-u", "UCX_NET_DEVICES", "-u", "OMPI_MCA_btl_tcp_if_include"]);
    let job = job.inside(["-u", "OMPI_MCA_oob_tcp_if_include", "-u", "XDG_CACHE_HOME"]);
    let job = job.inside([rig("two-hosts"), rig("with-slurm"), "--both".into()]);
    Some(job.start_command(["bash", "-ec", &script]).finish())
}

#[test]
fn every_task_runs_on_tagmq_with_the_users_settings() {
    let script = r#"
        mkdir .openmpi; echo mtl_tagmq_unexpected_limit = 3M >.openmpi/mca-params.conf
        export OMPI_MCA_pml=ob1
        tagmq srun -N 2 -n 2 layer plain --export=NONE 'a b'
        tagmq srun -N 2 --export=NONE ./layer none
        tagmq srun -N 2 --export HOME,A=1 ./layer list
        SLURM_EXPORT_ENV=NONE tagmq srun -N 2 ./layer variable
        echo '0-1 ./layer several' >programs; tagmq srun -N 2 --multi-prog programs
        XDG_CACHE_HOME=/dev/shm tagmq srun -N 2 ./layer unshared
        printf '#!/bin/sh\n%s srun ./layer batch\n' "$(command -v tagmq)" >batch
        sbatch --wait -N 2 --export=HOME,SLURM_CONF -o out batch; cat out"#;
    let Some(outcome) = on_cluster(script) else {
        return;
    };
    outcome.assert_succeeded();
    let jobs = ["none", "list", "variable", "several", "unshared", "batch"];
    for job in jobs.into_iter().chain(["plain] [--export=NONE] [a b"]) {
        for host in ["host1", "host2"] {
            outcome.assert_says(&[&format!("{host} of 2: pml=cm mtl=tagmq limit=3M [{job}]")]);
        }
    }
}

#[test]
fn a_task_has_the_names_and_status_that_srun_gives_it() {
    let script = r#"
        greet() { echo "hello from $SLURM_JOB_NAME in $(squeue --steps -h -o %j)"; }; export -f greet
        ln -s /bin/bash solver
        salloc -J study -n 1 tagmq srun ./solver -c 'greet; exit 7' || echo "status $?""#;
    let Some(outcome) = on_cluster(script) else {
        return;
    };
    outcome
        .assert_says(&["hello from study in solver"])
        .assert_says(&["status 7"]);
}

#[rstest]
#[case::a_launcher_as_each_task("srun -n 4 tagmq run ./layer", &["4 separate jobs", "tagmq srun -n 4"])]
#[case::another_layer("tagmq srun --export=ALL,OMPI_MCA_pml=ob1 ./layer", &["pml to \"ob1\""])]
#[case::a_node_without_the_plugin(
    "cp $(command -v tagmq) /dev/shm; XDG_CACHE_HOME=/dev/shm /dev/shm/tagmq srun -N 2 -n 4 ./layer",
    &["host2 cannot see the plugin", "XDG_CACHE_HOME"]
)]
fn a_mistake_stops_the_job_with_its_remedy(#[case] script: &str, #[case] parts: &[&str]) {
    let Some(outcome) = on_cluster(script) else {
        return;
    };
    outcome
        .assert_stopped()
        .assert_says(parts)
        .assert_never_says("pml=cm");
}

/// As under `srun --pty bash`, the task is a shell.
#[test]
fn a_shell_that_slurm_started_may_call_tagmq_run() {
    let script = "srun -n 2 sh -c '[ $SLURM_PROCID = 1 ] || tagmq run -n 2 ./layer; exit $?'";
    let Some(outcome) = on_cluster(script) else {
        return;
    };
    assert_eq!(
        outcome.assert_succeeded().lines_with(&["of 2: pml=cm"]),
        2,
        "{outcome}"
    );
}

#[test]
fn a_stuck_step_is_found_by_its_srun_and_from_another_step() {
    let program = tagmq_mpi_tests::compile("why", &[]);
    let script = format!(
        r#"
        tagmq srun -N 2 -n 2 '{}' wrong_tag 2>errors &
        until grep -qs Deadlock errors; do sleep 0.1; done
        tagmq why $!
        srun --overlap --jobid "$(squeue -h -o %i)" -N 1 -n 1 tagmq why
        scancel --user root"#,
        program.display()
    );
    let Some(outcome) = on_cluster(&script) else {
        return;
    };
    let answers = outcome.lines_with(&["Deadlock: rank 0 sent tag 12, but rank 1 waits"]);
    assert_eq!(answers, 2, "{outcome}");
}
