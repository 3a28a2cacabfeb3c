//! Configures UCX and finds out what devices it has.

use std::ffi::{CStr, CString};
use std::ptr;
use std::time::Duration;

use super::library::{Ucx, is_set, sys};
use super::log::{Capture, take_complaint};
use crate::os::memory_hooks::Hooks;
use crate::transport::Fault;
use crate::transport::network::Priority;

/// How the names of UCX's transports for RDMA devices begin.
const RDMA_PREFIXES: [&str; 5] = ["rc_", "dc_", "ud_", "ugni_", "srd"];

const COMMON: [(&str, &str); 3] = [
    // UCX's shared memory cannot report a dead peer, and would need room in /dev/shm.
    ("TLS", "^sm,self"),
    ("KEEPALIVE_INTERVAL", "2s"),
    // Otherwise connecting to a silent host blocks for two minutes.
    ("TCP_CONN_NB", "y"),
];

const FOR_SOCKETS: [(&str, &str); 4] = [
    // UCX 1.13 aborts if a connection breaks in the middle of a message that it has not copied.
    ("ZCOPY_THRESH", "inf"),
    ("TCP_TX_SEG_SIZE", "64k"),
    // A second interface is more often a container bridge than a second way to the peer.
    ("MAX_RNDV_RAILS", "1"),
    ("MAX_EAGER_RAILS", "1"),
];

pub struct Context {
    pub ucx: Ucx,
    pub handle: sys::ucp_context_h,
    /// What feeds the registration cache, if there is one.
    pub hooks: Option<Hooks>,
    _log: Capture,
}

impl Context {
    /// Opens a context tuned for the best devices that UCX finds.
    pub fn open(ucx: Ucx, connect_timeout: Duration) -> Result<(Self, Priority), Fault> {
        let retries = syn_retries(connect_timeout).to_string();
        let mut common = COMMON.to_vec();
        // In UCX 1.13, setting the retries overwrites the field after them.
        let repair = ("TCP_TX_MAX_BUFS", "-1");
        if !spellings(repair).is_empty() {
            common.extend([("TCP_SYN_CNT", &*retries), repair]);
        }
        let context = Self::with(ucx, &[&common[..], &FOR_SOCKETS].concat(), None)?;
        match priority(&context.report()) {
            Some(Priority::Sockets) => Ok((context, Priority::Sockets)),
            Some(better) => {
                drop(context);
                Ok((Self::with(ucx, &common, Hooks::start())?, better))
            }
            None => Err(Fault::new(
                with_complaint("UCX has no network device".into()),
                CHECK_DEVICES,
            )),
        }
    }

    fn with(ucx: Ucx, defaults: &[(&str, &str)], hooks: Option<Hooks>) -> Result<Self, Fault> {
        let log = Capture::start(ucx);
        take_complaint();
        let parameters = sys::ucp_params_t {
            field_mask: sys::UCP_PARAM_FIELD_FEATURES.into(),
            features: sys::UCP_FEATURE_AM.into(),
            ..Default::default()
        };
        let (mut config, mut handle) = (ptr::null_mut(), ptr::null_mut());
        let (major, minor) = (sys::UCP_API_MAJOR, sys::UCP_API_MINOR);
        // SAFETY: the configuration is used only between being read and being released.
        let status = unsafe {
            let status = ucx.ucp_config_read(ptr::null(), ptr::null(), &mut config);
            check(ucx, status, "read its configuration")?;
            for (name, value) in defaults.iter().flat_map(|&default| spellings(default)) {
                ucx.ucp_config_modify(config, name.as_ptr(), value.as_ptr());
            }
            let start = || ucx.ucp_init_version(major, minor, &parameters, config, &mut handle);
            let status = ucx.with_cache(hooks, start);
            ucx.ucp_config_release(config);
            status
        };
        check(ucx, status, "start")?;
        Ok(Self {
            ucx,
            handle,
            hooks,
            _log: log,
        })
    }

    /// UCX lists the transports that its configuration leaves only in this text.
    fn report(&self) -> String {
        let (mut text, mut len) = (ptr::null_mut(), 0);
        // SAFETY: once the stream is closed, `text` is a string from `malloc`.
        unsafe {
            let stream = libc::open_memstream(&mut text, &mut len);
            if stream.is_null() {
                return String::new();
            }
            self.ucx.ucp_context_print_info(self.handle, stream.cast());
            libc::fclose(stream);
            let report = CStr::from_ptr(text).to_string_lossy().into_owned();
            libc::free(text.cast());
            report
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the worker, which owns this context, has been destroyed.
        unsafe { self.ucx.ucp_cleanup(self.handle) };
    }
}

const CHECK_DEVICES: &str = "compare the UCX_* variables with what `ucx_info -d` lists";

/// Turns the status of a step in opening into a fault.
pub fn check(ucx: Ucx, status: sys::ucs_status_t, step: &str) -> Result<(), Fault> {
    if status == sys::UCS_OK {
        return Ok(());
    }
    let cause = format!("UCX could not {step}: {}", ucx.describe(status));
    Err(Fault::new(with_complaint(cause), CHECK_DEVICES))
}

pub fn with_complaint(cause: String) -> String {
    match take_complaint() {
        Some(complaint) => format!("{cause} ({complaint})"),
        None => cause,
    }
}

/// The names under which to set one of our defaults: none if the user has set it. Older releases
/// know a transport's settings only without their prefix, and newer ones only with it.
fn spellings((name, value): (&str, &str)) -> Vec<(CString, CString)> {
    let names = [Some(name), name.strip_prefix("TCP_")];
    let names = names.into_iter().flatten();
    if names.clone().any(|name| is_set(&format!("UCX_{name}"))) {
        return Vec::new();
    }
    let pair = |name| Some((CString::new(name).ok()?, CString::new(value).ok()?));
    names.filter_map(pair).collect()
}

/// The most retries after which the kernel gives up connecting within `timeout`.
///
/// Only the kernel can keep this deadline. It hears from the host of a busy or stopped peer,
/// whereas UCX hears nothing until the peer polls.
fn syn_retries(timeout: Duration) -> u32 {
    // Up to five waits of a second come first, then waits that double, up to two minutes.
    let seconds = |retries: u32| (1..=retries).map(|n| 120.min(1 << n.min(7))).sum::<u64>() + 5;
    let in_time = (1..=127).take_while(|&retries| seconds(retries) <= timeout.as_secs());
    in_time.last().unwrap_or(1)
}

/// Reads lines such as `# resource 1 : md 1 dev 1 flags -- tcp/eth0`.
fn priority(report: &str) -> Option<Priority> {
    let priority = |line: &str| {
        let mut words = line.split_whitespace().skip_while(|word| *word != "flags");
        let (flags, resource) = (words.nth(1)?, words.next()?);
        let is_auxiliary = flags.contains('a');
        let is_rdma = RDMA_PREFIXES.iter().any(|name| resource.starts_with(name));
        match (is_auxiliary, is_rdma) {
            (true, _) => None,
            (false, true) => Some(Priority::Rdma),
            (false, false) => resource.starts_with("tcp/").then_some(Priority::Sockets),
        }
    };
    report.lines().filter_map(priority).max()
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case(&["-- self/memory0", "-- posix/memory", "-- cuda_copy/cuda"], None)]
    #[case(&["-- tcp/ib0", "-- tcp/rc_0"], Some(Priority::Sockets))]
    #[case(&["a- ud_verbs/mlx4_0:1", "-- tcp/lo"], Some(Priority::Sockets))]
    #[case(&["-- rc_verbs/mlx4_0:1", "-- tcp/lo"], Some(Priority::Rdma))]
    #[case(&["-- tcp/lo", "-- ugni_smsg/aries:0"], Some(Priority::Rdma))]
    fn only_an_rdma_device_makes_the_priority(
        #[case] found: &[&str],
        #[case] wanted: Option<Priority>,
    ) {
        let line = |found| format!("#      resource 0  :  md 0  dev 0  flags {found}\n");
        let resources: String = found.iter().map(line).collect();
        let report = format!("#     component 4  :  ib\n{resources}");
        assert_eq!(priority(&report), wanted);
    }

    #[rstest]
    #[case(0, 1)]
    #[case(11, 2)]
    #[case(30, 3)]
    #[case(35, 4)]
    #[case(10_000_000_000, 127)]
    fn the_kernel_gives_up_in_time(#[case] seconds: u64, #[case] retries: u32) {
        assert_eq!(syn_retries(Duration::from_secs(seconds)), retries);
    }
}
