//! Real pinning and real registration caches: Soft-RoCE, in the emulated machine of
//! `rigs/with-rdma`.

use std::path::Path;

use tagmq_mpi_tests::{Job, require, rig, scratch_folder, succeeds, tagmq};

const VERBS: &str = "--mca mtl_tagmq_transports ofi --mca mtl_tagmq_ofi_provider verbs";
const UCX: &str = "--mca mtl_tagmq_transports ucx";

/// Each of these would have a library install memory hooks of its own.
const RIVALS: &str = "--mca osc ucx -x UCX_MEM_EVENTS=y -x FI_MR_CACHE_MONITOR=memhooks";

#[test]
fn buffers_are_registered_once_and_never_stale() {
    run_in_one_boot(&[
        (&[VERBS, RIVALS], "cached_and_fresh"),
        (&[UCX, RIVALS], "cached_and_fresh"),
        (&[VERBS], "fresh_after_ucx_loads"),
    ]);
}

/// Each job is some options for mpirun, and a case of `c/rdma_grouped.c`.
fn run_in_one_boot(jobs: &[(&[&str], &str)]) {
    let has_emulator = succeeds(["qemu-system-x86_64", "--version"]);
    if !require(has_emulator, "the packages that rigs/with-rdma names") {
        return;
    }
    let folder = scratch_folder();
    let program = folder.path().join("cases");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("c/rdma_grouped.c");
    let [source, program] = [source, program].map(|path| path.display().to_string());
    assert!(succeeds(["mpicc", "-O2", &source, "-o", &program]));

    let line = |(options, case): &(&[&str], &str)| {
        let options = options.join(" ");
        format!("echo {case} {options}; timeout 150 \"$0\" run -n 2 {options} \"$1\" {case}")
    };
    let script = Vec::from_iter(jobs.iter().map(line)).join("\n");
    let job = Job::local().inside([rig("with-rdma")]).limit(600);
    let job = job.env("UCX_TLS", "rc_verbs,ud_verbs");
    let job = job.env("UCX_NET_DEVICES", "rxe0:1");
    let tagmq = tagmq().display().to_string();
    let outcome = job.start_command(["sh", "-ec", &script, &tagmq, &program]);
    let outcome = outcome.finish();
    let passed = outcome.assert_succeeded().lines_with(&["case passed"]);
    assert_eq!(passed, jobs.len(), "{}", outcome.output());
}
