//! The ways in which a job's ranks can be joined.

use crate::job::Job;
use crate::machine::{has_conda, has_headers, may_unshare, require, rig, succeeds};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// One host, default settings.
    Shm,
    /// The real libpsm2, with no adapter.
    Psm2,
    /// The real libpsm_infinipath, with no adapter.
    Psm,
    /// One libfabric provider, on loopback.
    Ofi(&'static str),
    /// UCX's TCP, on loopback.
    Ucx,
    /// Two hosts, default settings. Even ranks are on `host1` and odd ranks on `host2`.
    TwoHosts,
    /// The same, with UCX between the hosts.
    TwoHostsUcx,
}

impl Job {
    /// A two-rank job on `route`, or `None` if the test has to be skipped on this machine.
    pub fn on(route: Route) -> Option<Self> {
        match route {
            Route::Shm => Some(Self::local()),
            Route::Psm2 => without_adapter("psm2"),
            Route::Psm => without_adapter("psm"),
            Route::Ofi(provider) => Some(only("ofi")?.set("ofi_provider", provider)),
            Route::Ucx => Some(only("ucx")?.env("UCX_TLS", "tcp")),
            Route::TwoHosts => two_hosts("ofi"),
            Route::TwoHostsUcx => Some(two_hosts("ucx")?.set("transports", "shm,ucx")),
        }
    }

    /// A two-rank job on this host, with every network held to loopback.
    pub fn local() -> Self {
        let interfaces = [
            "FI_NET_IFACE",
            "FI_TCP_IFACE",
            "FI_UDP_IFACE",
            "UCX_NET_DEVICES",
            "OMPI_MCA_btl_tcp_if_include",
            "OMPI_MCA_oob_tcp_if_include",
        ];
        let pin = |job: Self, variable| job.env(variable, "lo");
        interfaces.into_iter().fold(Self::new(), pin)
    }
}

/// A local job under one of conda-forge's Open MPIs, or `None` if the test has to be skipped.
pub fn in_conda(version: &str) -> Option<Job> {
    has_conda(version)
        .then(|| Job::local().around([rig("in-conda").into_os_string(), version.into()]))
}

fn is_installed(transport: &str) -> bool {
    let need = format!("the library and headers of the {transport} transport");
    require(has_headers(transport), &need)
}

fn only(transport: &str) -> Option<Job> {
    is_installed(transport).then(|| Job::local().set("transports", transport))
}

fn without_adapter(library: &str) -> Option<Job> {
    Some(only(library)?.inside([rig("psm-env"), library.into()]))
}

fn two_hosts(transport: &str) -> Option<Job> {
    let possible =
        is_installed(transport) && require(succeeds(["ip", "-V"]), "iproute2") && may_unshare();
    possible.then(|| {
        let job = Job::new().privileged().inside([rig("two-hosts")]);
        job.options(["--map-by", "node", "--bind-to", "none"])
    })
}
