//! Starts UCX and finds out what devices it has.

use std::ffi::CStr;
use std::net::IpAddr;
use std::{fs, ptr};

use super::library::{Ucx, sys};
use super::log::{Capture, take_complaint};
use super::tuning;
use crate::sys::memory_hooks::Hooks;
use crate::sys::{locked_memory_limit, start_library};
use crate::transport::{Fault, Opening};

/// How the names of UCX's transports for RDMA devices begin, and whether each can signal a
/// descriptor. UCX passes over those that cannot, if it is asked for one.
const RDMA: [(&str, bool); 5] = [
    ("rc_", true),
    ("dc_", true),
    ("ud_", true),
    ("ugni_", false),
    ("srd", false),
];

/// A UCX context, and what it found on this host.
pub struct Context {
    pub ucx: Ucx,
    pub handle: sys::ucp_context_h,
    /// What feeds the registration cache, if there is one.
    pub hooks: Option<Hooks>,
    pub devices: Devices,
    pub locked_memory: Option<usize>,
    _log: Capture,
}

/// The interfaces that UCX's configuration leaves it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Devices {
    /// Those on adapters, counting the ones that only help others to connect.
    pub rdma_interfaces: usize,
    pub has_rdma: bool,
    pub has_tcp: bool,
    /// The address that TCP between hosts must use, if it has no choice.
    pub only_address: Option<IpAddr>,
    pub lacks_wakeup: bool,
}

impl Context {
    /// Opens a context tuned for the best devices that UCX finds. Only a context lists them, so a
    /// wrong guess costs a second one.
    pub fn open(ucx: Ucx, opening: &Opening<'_>) -> Result<Self, Fault> {
        let adapters = fs::read_dir("/sys/class/infiniband");
        let guess = Devices {
            has_rdma: adapters.is_ok_and(|mut adapters| adapters.next().is_some()),
            ..Devices::default()
        };
        let context = Self::tuned_for(guess, ucx, opening)?;
        let found = context.devices;
        if !found.has_rdma && !found.has_tcp {
            let cause = with_complaint("UCX has no network device".into());
            return Err(Fault::new(cause, CHECK_DEVICES));
        }
        if found.has_rdma == guess.has_rdma && !found.lacks_wakeup {
            return Ok(context);
        }
        drop(context);
        Self::tuned_for(found, ucx, opening)
    }

    fn tuned_for(expected: Devices, ucx: Ucx, opening: &Opening<'_>) -> Result<Self, Fault> {
        let log = Capture::start(ucx);
        take_complaint();
        let hooks = expected.has_rdma.then(Hooks::start).flatten();
        let locked_memory = expected.has_rdma.then(locked_memory_limit).flatten();
        // By the job's size UCX chooses between a queue pair for each peer and a shared one.
        let fields = sys::UCP_PARAM_FIELD_FEATURES
            | sys::UCP_PARAM_FIELD_ESTIMATED_NUM_EPS
            | sys::UCP_PARAM_FIELD_ESTIMATED_NUM_PPN;
        let wakeup = sys::UCP_FEATURE_WAKEUP * u32::from(!expected.lacks_wakeup);
        let parameters = sys::ucp_params_t {
            field_mask: fields.into(),
            features: (sys::UCP_FEATURE_AM | wakeup).into(),
            estimated_num_eps: opening.ranks.max(1) as usize,
            estimated_num_ppn: opening.local_ranks.max(1) as usize,
            ..Default::default()
        };
        let (mut config, mut handle) = (ptr::null_mut(), ptr::null_mut());
        let (major, minor) = (sys::UCP_API_MAJOR, sys::UCP_API_MINOR);
        // SAFETY: the configuration is used only between being read and being released.
        let start = || unsafe {
            let status = ucx.ucp_config_read(ptr::null(), ptr::null(), &mut config);
            check(ucx, status, "read its configuration")?;
            let init = || ucx.ucp_init_version(major, minor, &parameters, config, &mut handle);
            let status = ucx.with_cache(hooks, init);
            ucx.ucp_config_release(config);
            check(ucx, status, "start")
        };
        start_library(tuning::for_context(expected.has_rdma, locked_memory), start)?;
        let mut context = Self {
            ucx,
            handle,
            hooks,
            devices: expected,
            locked_memory,
            _log: log,
        };
        context.devices = Devices::listed_in(&context.report());
        Ok(context)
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

impl Devices {
    /// Reads lines such as `# resource 1 : md 1 dev 1 flags -- tcp/eth0`.
    fn listed_in(report: &str) -> Self {
        let (mut devices, mut interfaces) = (Self::default(), Vec::new());
        for line in report.lines() {
            let mut words = line.split_whitespace().skip_while(|word| *word != "flags");
            let (Some(flags), Some(resource)) = (words.nth(1), words.next()) else {
                continue;
            };
            let carries_data = !flags.contains('a');
            devices.has_tcp |= carries_data && resource.starts_with("tcp/");
            interfaces.extend(resource.strip_prefix("tcp/"));
            if let Some((_, has_wakeup)) = RDMA.iter().find(|rdma| resource.starts_with(rdma.0)) {
                devices.rdma_interfaces += 1;
                devices.has_rdma |= carries_data;
                devices.lacks_wakeup |= !has_wakeup;
            }
        }
        if let [only] | ["lo", only] | [only, "lo"] = interfaces[..] {
            devices.only_address = address_of(only);
        }
        devices
    }
}

/// UCX prefers IPv4 too.
fn address_of(interface: &str) -> Option<IpAddr> {
    let all = if_addrs::get_if_addrs().ok()?.into_iter();
    let its = all.filter(|found| found.name == interface);
    its.map(|found| found.ip()).min_by_key(IpAddr::is_ipv6)
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case(&["-- self/memory0", "-- posix/memory", "-- cuda_copy/cuda"], (0, false, false, false))]
    #[case(&["-- tcp/ib0", "-- tcp/rc_0"], (0, false, true, false))]
    #[case(&["a- ud_verbs/mlx4_0:1", "-- tcp/lo"], (1, false, true, false))]
    #[case(&["-- rc_verbs/mlx4_0:1", "a- ud_verbs/mlx4_0:1"], (2, true, false, false))]
    #[case(&["-- tcp/lo", "-- ugni_smsg/aries:0"], (1, true, true, true))]
    fn only_a_device_that_carries_data_counts(
        #[case] found: &[&str],
        #[case] wanted: (usize, bool, bool, bool),
    ) {
        let line = |found| format!("#      resource 0  :  md 0  dev 0  flags {found}\n");
        let resources: String = found.iter().map(line).collect();
        let found = Devices::listed_in(&format!("#     component 4  :  ib\n{resources}"));
        let Devices {
            rdma_interfaces,
            has_rdma,
            has_tcp,
            lacks_wakeup,
            ..
        } = found;
        assert_eq!((rdma_interfaces, has_rdma, has_tcp, lacks_wakeup), wanted);
    }
}
