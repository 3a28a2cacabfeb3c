//! Real pinning and real registration caches: Soft-RoCE, in the emulated machine of
//! `rigs/with-rdma`.

use std::path::Path;

use tagmq_mpi_tests::{Job, require, rig, scratch_folder, succeeds, tagmq};

const VERBS: &str = "--mca mtl_tagmq_transports ofi --mca mtl_tagmq_ofi_provider verbs";
const UCX: &str = "--mca mtl_tagmq_transports ucx";

/// Each of these would have a library install memory hooks of its own.
const RIVALS: &str = "--mca osc ucx -x UCX_MEM_EVENTS=y -x FI_MR_CACHE_MONITOR=memhooks";

/// `job LIMIT CASE OPTION...` runs a case of `c/rdma_grouped.c` with that `ulimit -l`, from which
/// root would be exempt.
const FUNCTIONS: &str = r#"tagmq=$0 cases=$1
job() (
    echo "$*"
    ulimit -l "$1"
    name=$2
    shift 2
    exec timeout 200 setpriv --bounding-set=-ipc_lock "$tagmq" run -n 2 "$@" "$cases" "$name"
)"#;

/// All in one boot, as that takes longer than the cases do.
#[test]
fn every_buffer_is_sent_registered_once_and_never_stale() {
    let has_emulator = succeeds(["qemu-system-x86_64", "--version"]);
    if !require(has_emulator, "the packages that rigs/with-rdma names") {
        return;
    }
    let folder = scratch_folder();
    let program = folder.path().join("cases");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("c/rdma_grouped.c");
    let [source, program] = [source, program].map(|path| path.display().to_string());
    assert!(succeeds(["mpicc", "-O2", &source, "-o", &program]));

    let script = format!(
        "{FUNCTIONS}
         job unlimited every_buffer {VERBS} {RIVALS}
         job unlimited every_buffer {UCX} {RIVALS}
         job unlimited fresh_after_ucx_loads {VERBS}
         job 8192 under_a_low_limit {UCX}
         if job 64 under_a_low_limit {UCX}; then exit 1; fi"
    );
    let job = Job::local().inside([rig("with-rdma")]).limit(900);
    let job = job.env("UCX_TLS", "rc_verbs,ud_verbs");
    let job = job.env("UCX_NET_DEVICES", "rxe0:1");
    let tagmq = tagmq().display().to_string();
    let outcome = job.start_command(["sh", "-ec", &script, &tagmq, &program]);
    let outcome = outcome.finish();
    let passed = outcome.assert_succeeded().lines_with(&["case passed"]);
    assert_eq!(passed, 4, "{}", outcome.output());
    outcome.assert_says(&["tagmq:", "ulimit -l is 64 KiB", "set ulimit -l"]);
}
