//! Every case of `rigs/gpu`, under conda-forge's CUDA-aware Open MPI and a stand-in driver.

use tagmq_mpi_tests::{Job, has_conda, rig};

#[test]
fn device_buffers_work_in_every_call() {
    if has_conda("ompi5") {
        let job = Job::local().around([rig("with-fake-gpu")]);
        let job = job.options(["--bind-to", "none"]);
        // With no case named, it runs them all.
        job.assert_conforms_in("");
    }
}

/// In 4.1 it is otherwise a BTL that starts Open MPI's CUDA layer.
#[test]
fn device_buffers_work_under_4_1_with_no_btl_but_self() {
    if has_conda("ompi4") {
        let job = Job::local().around([rig("with-fake-gpu")]);
        let job = job.env("SERIES", "ompi4").mca("btl", "self");
        job.assert_conforms_in("device_to_device vector");
    }
}
