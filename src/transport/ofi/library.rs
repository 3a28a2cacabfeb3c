//! Loads libfabric, and asks it what a provider offers.

use std::ffi::{CStr, CString, c_char};
use std::ptr::{self, NonNull};

use once_cell::sync::OnceCell;

use super::monitor::{self, Monitor};
use super::sys::{self, fi_info};
use super::tuning;
use crate::sys::{Variables, start_library};
use crate::transport::Fault;

/// The loaded libfabric. It is never unloaded, because some providers' exit code does not survive that.
pub struct Library {
    pub functions: sys::Fabric,
    version: u32,
}

/// One way of opening an endpoint.
pub struct Offer {
    info: NonNull<fi_info>,
    library: &'static Library,
}

impl Library {
    /// The library reads its variables once, so only the first caller's `ranks` count.
    pub fn load(ranks: u32) -> Result<&'static Self, Fault> {
        static LIBRARY: OnceCell<Library> = OnceCell::new();
        LIBRARY.get_or_try_init(|| {
            let unusable = |error: &libloading::Error| {
                let cause = format!("libfabric cannot be loaded ({error})");
                Fault::new(cause, "install libfabric1, or add it to LD_LIBRARY_PATH")
            };
            // SAFETY: this is the library that the bindings describe.
            let load = || unsafe { sys::Fabric::new("libfabric.so.1") };
            let functions = start_library(Variables::for_loading(), load);
            let functions = functions.map_err(|error| unusable(&error))?;
            // The other functions used here are as old as this one.
            functions.fi_getinfo.as_ref().map_err(unusable)?;
            let headers = sys::FI_MAJOR_VERSION << 16 | sys::FI_MINOR_VERSION;
            // SAFETY: it only returns a number.
            let version = headers.min(unsafe { functions.fi_version() });
            let library = Self { functions, version };
            library.start(ranks);
            Ok(library)
        })
    }

    /// The reliable endpoints of one core provider, alone or under a utility provider.
    ///
    /// Providers take up an offer to register buffers even when they could do it better
    /// themselves, so it is made only with `will_register`.
    pub fn offers(&'static self, provider: &str, will_register: bool) -> Vec<Offer> {
        // Their rendezvous is a remote read, which we can start a round trip sooner.
        let reads = u64::from(sys::FI_RMA | sys::FI_READ | sys::FI_REMOTE_READ);
        let is_worth_reading =
            |offer: &Offer| offer.provider().ends_with("ofi_rxm") || offer.provider() == "efa";
        let plain = self.offers_with(0, provider, will_register);
        let has_better =
            |offer: &Offer| !is_worth_reading(offer) && !offer.provider().contains(';');
        let reading = match plain.iter().any(is_worth_reading) && !plain.iter().any(has_better) {
            true => self.offers_with(reads, provider, will_register),
            false => Vec::new(),
        };
        let (mut offers, name) = (plain, |it: &Offer| {
            (it.provider(), it.fabric(), it.device(), it.address_format())
        });
        for offer in reading.into_iter().filter(is_worth_reading) {
            let mut same = offers.iter_mut();
            if let Some(plain) = same.find(|it| !it.can_read() && name(it) == name(&offer)) {
                *plain = offer;
            }
        }
        offers
    }

    fn offers_with(&'static self, caps: u64, provider: &str, will_register: bool) -> Vec<Offer> {
        let (Some(hints), Ok(provider)) = (self.copy(ptr::null()), CString::new(provider)) else {
            return Vec::new();
        };
        let mr_mode = sys::FI_MR_VIRT_ADDR
            | sys::FI_MR_ALLOCATED
            | sys::FI_MR_PROV_KEY
            | sys::FI_MR_ENDPOINT
            | if will_register { sys::FI_MR_LOCAL } else { 0 };
        let mut list = ptr::null_mut();
        // SAFETY: a new `fi_info` has all its parts, and frees its name with `free`.
        unsafe {
            let info = &mut *hints.info.as_ptr();
            info.caps = caps | u64::from(sys::FI_MSG | sys::FI_TAGGED);
            if provider.as_bytes() == b"efa" {
                // Otherwise it also opens its shared-memory provider.
                info.caps |= sys::FI_REMOTE_COMM;
            }
            info.mode = sys::FI_CONTEXT | sys::FI_CONTEXT2;
            (*info.ep_attr).type_ = sys::FI_EP_RDM;
            (*info.tx_attr).msg_order = sys::FI_ORDER_SAS.into();
            (*info.rx_attr).msg_order = sys::FI_ORDER_SAS.into();
            let domain = &mut *info.domain_attr;
            domain.mr_mode = mr_mode as _;
            domain.threading = sys::FI_THREAD_DOMAIN;
            domain.resource_mgmt = sys::FI_RM_ENABLED;
            (*info.fabric_attr).prov_name = libc::strdup(provider.as_ptr());
            let (node, service) = (ptr::null(), ptr::null());
            (self.functions).fi_getinfo(self.version, node, service, 0, info, &mut list);
        }
        // SAFETY: each entry lives until the list is freed, which is after its last use.
        unsafe {
            let entries = std::iter::successors(list.as_ref(), |entry| entry.next.as_ref());
            let offers = entries.filter_map(|entry| self.copy(entry)).collect();
            self.functions.fi_freeinfo(list);
            offers
        }
    }

    pub fn describe(&self, error: i32) -> String {
        // SAFETY: it returns a lasting string for any number.
        unsafe { text(self.functions.fi_strerror(error.abs())) }.to_lowercase()
    }

    /// Has the library read its variables, with our defaults in place of those that are unset, and
    /// settles who watches the memory that it caches.
    fn start(&self, ranks: u32) {
        let monitor = Monitor::choose(self.version);
        let mut variables = tuning::for_start(ranks);
        if monitor == Monitor::Missing {
            variables = variables.forced("FI_MR_CACHE_MAX_COUNT", 0);
        }
        // SAFETY: the list is freed as it was given.
        start_library(variables, || unsafe {
            let (mut list, mut count) = (ptr::null_mut(), 0);
            if self.functions.fi_getparams(&mut list, &mut count) == 0 {
                self.functions.fi_freeparams(list);
            }
        });
        if monitor == Monitor::Imported {
            monitor::import(&self.functions);
        }
    }

    /// A copy of null is a blank.
    fn copy(&'static self, info: *const fi_info) -> Option<Offer> {
        // SAFETY: both callers pass null or a live entry.
        let info = NonNull::new(unsafe { self.functions.fi_dupinfo(info) })?;
        Some(Offer {
            info,
            library: self,
        })
    }
}

impl Offer {
    pub fn library(&self) -> &'static Library {
        self.library
    }

    pub fn as_ptr(&self) -> *mut fi_info {
        self.info.as_ptr()
    }

    /// Such as `net` or `verbs;ofi_rxm`.
    pub fn provider(&self) -> String {
        // SAFETY: an offer has all its parts, and its names are null or strings.
        unsafe { text((*self.info().fabric_attr).prov_name) }
    }

    pub fn fabric(&self) -> String {
        // SAFETY: as for `provider`.
        unsafe { text((*self.info().fabric_attr).name) }
    }

    /// The device or network interface.
    pub fn device(&self) -> String {
        // SAFETY: as for `provider`.
        unsafe { text(self.domain().name) }
    }

    /// In bits a second, or 0 if the provider does not say.
    pub fn speed(&self) -> usize {
        // SAFETY: the description of the adapter, and each of its parts, is null or the offer's.
        let link = unsafe {
            self.info()
                .nic
                .as_ref()
                .and_then(|nic| nic.link_attr.as_ref())
        };
        link.map_or(0, |link| link.speed)
    }

    /// As sysfs writes it.
    pub fn pci_address(&self) -> Option<String> {
        // SAFETY: as for `speed`. The union's only member is plain numbers.
        let (bus, pci) = unsafe {
            let bus = self.info().nic.as_ref()?.bus_attr.as_ref()?;
            (bus.bus_type, bus.attr.pci)
        };
        let (domain, number, device) = (pci.domain_id, pci.bus_id, pci.device_id);
        (bus == sys::FI_BUS_PCI).then(|| {
            format!(
                "{domain:04x}:{number:02x}:{device:02x}.{:x}",
                pci.function_id
            )
        })
    }

    pub fn can_read(&self) -> bool {
        self.info().caps & u64::from(sys::FI_RMA) != 0
    }

    pub fn address_format(&self) -> u32 {
        self.info().addr_format
    }

    pub fn endpoint(&self) -> &sys::fi_ep_attr {
        // SAFETY: an offer has all its parts.
        unsafe { &*self.info().ep_attr }
    }

    pub fn domain(&self) -> &sys::fi_domain_attr {
        // SAFETY: an offer has all its parts.
        unsafe { &*self.info().domain_attr }
    }

    /// The most bytes that need no more than one of the provider's own packets.
    pub fn inject_size(&self) -> usize {
        // SAFETY: an offer has all its parts.
        unsafe { (*self.info().tx_attr).inject_size }
    }

    /// How many receives may be posted at once.
    pub fn receive_depth(&self) -> usize {
        // SAFETY: an offer has all its parts.
        unsafe { (*self.info().rx_attr).size }
    }

    fn info(&self) -> &fi_info {
        // SAFETY: the offer owns it.
        unsafe { self.info.as_ref() }
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        // SAFETY: it came from `fi_dupinfo`, and nothing else frees it.
        unsafe { self.library.functions.fi_freeinfo(self.info.as_ptr()) };
    }
}

/// # Safety
/// `string` is null or ends in a zero byte.
unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into()
}
