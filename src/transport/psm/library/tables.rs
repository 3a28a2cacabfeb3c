//! [`Calls`](super::Calls) for the functions loaded from each library. Most differ only in their names.

use std::ffi::CStr;

use super::calls::{Code, OK};

fn text(start: *const std::ffi::c_char) -> String {
    // SAFETY: the libraries give null or a C string.
    let text = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) });
    text.map_or_else(String::new, |text| text.to_string_lossy().trim().into())
}

fn checked<T>(code: Code, value: T) -> Result<T, Code> {
    if code == OK { Ok(value) } else { Err(code) }
}

/// A function of the fast path, without the bindings' test for one that is missing.
///
/// # Safety
/// `load` must require it.
#[inline(always)]
unsafe fn found<F: Copy>(function: &Result<F, libloading::Error>) -> F {
    // SAFETY: a table that lacked it was refused.
    unsafe { *function.as_ref().unwrap_unchecked() }
}

/// Implements `Calls` for the `Table` in scope. It takes the names of the functions that both
/// libraries have, then those of the others, and the methods that call them.
macro_rules! implement {
    (
        $init:ident, $register:ident, $string:ident, $finalize:ident, $units:ident,
        $defaults:ident, $open:ident, $close:ident, $share:ident, $connect:ident, $poll:ident,
        $mq_init:ident, $mq_finalize:ident, $cancel:ident;
        $($other:ident),*;
        $($messages:item)*
    ) => {
        use std::ffi::{c_char, c_int};
        use std::mem::MaybeUninit;
        use std::ptr::{null, null_mut, without_provenance_mut};

        use super::super::calls::{Calls, Code, Handle, OK, Opener, Status, Tag, Trouble};
        use super::super::complaint;
        use super::super::generation::Generation;
        use super::{checked, found, text};

        extern "C" fn on_error<E, T>(
            endpoint: *mut E,
            code: Code,
            message: *const c_char,
            _: T,
        ) -> Code {
            if matches!(code, DEVICE_FAILURE | NO_NETWORK) {
                complaint::note_adapter_failure(endpoint.addr(), text(message));
            }
            complaint::note(text(message));
            code
        }

        // Each body is one foreign call, under the contract stated on the trait.
        #[allow(unsafe_op_in_unsafe_fn)]
        impl Calls for Table {
            const GENERATION: &'static Generation = &GENERATION;
            const VERSION: (c_int, c_int) = (MAJOR as c_int, MINOR as c_int);

            fn load() -> Result<Self, String> {
                // PSM exports hundreds of unversioned internals, so it stays local.
                let flags = libc::RTLD_NOW | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
                // SAFETY: this is the library whose headers the table was made from.
                let table = unsafe {
                    libloading::os::unix::Library::open(Some(GENERATION.file), flags)
                        .and_then(|library| Self::from_library(library))
                };
                let table = table.map_err(|error| error.to_string())?;
                macro_rules! require {
                    ($function:ident) => {
                        table.$function.as_ref().map_err(ToString::to_string)?
                    };
                }
                require!($init);
                require!($register);
                require!($string);
                require!($finalize);
                require!($units);
                require!($defaults);
                require!($open);
                require!($close);
                require!($share);
                require!($connect);
                require!($poll);
                require!($mq_init);
                require!($mq_finalize);
                $(require!($other);)*
                require!($cancel);
                Ok(table)
            }

            fn trouble(code: Code) -> Trouble {
                match code {
                    TOO_MANY_ENDPOINTS => Trouble::SecondEndpoint,
                    // The driver's refusal to assign a context arrives as a device failure.
                    NO_PORTS_AVAIL | NO_RESOURCES | DEVICE_FAILURE => Trouble::NoContext,
                    NO_NETWORK | NO_DEVICE => Trouble::NoLink,
                    TIMEOUT | CLOSE_TIMEOUT => Trouble::Timeout,
                    UNREACHABLE => Trouble::SameAdapter,
                    _ => Trouble::Other,
                }
            }

            fn describe(&self, code: Code) -> String {
                // SAFETY: it looks up a constant, and needs no started library.
                text(unsafe { self.$string(code) })
            }

            unsafe fn init(&self, major: &mut c_int, minor: &mut c_int) -> Code {
                self.$init(major, minor)
            }

            unsafe fn register_handler(&self) -> Code {
                self.$register(null_mut(), Some(on_error))
            }

            unsafe fn finalize(&self) -> Code {
                self.$finalize()
            }

            unsafe fn num_devunits(&self, units: &mut u32) -> Code {
                self.$units(units)
            }

            unsafe fn ep_open(&self, key: &[u8; 16], how: Opener) -> Result<(Handle, u64), Code> {
                let mut options = OpenOptions::default();
                checked(self.$defaults(&mut options), ())?;
                options.timeout = how.timeout_ns;
                options.affinity = AFFINITY_SKIP as c_int;
                options.unit = how.unit.map_or(options.unit, |unit| unit as c_int);
                options.port = how.port.map_or(options.port, |port| port as c_int);
                options.senddesc_num = how.pools.descriptors as c_int;
                options.sendbufs_num = how.pools.buffers as c_int;
                options.imm_size = how.pools.immediate as c_int;
                let (mut endpoint, mut id) = (null_mut(), 0);
                let code = self.$open(key.as_ptr(), &options, &mut endpoint, &mut id);
                checked(code, (endpoint.cast(), id))
            }

            unsafe fn ep_close(&self, endpoint: Handle, force: bool, timeout_ns: i64) -> Code {
                let mode = if force { CLOSE_FORCE } else { CLOSE_GRACEFUL };
                self.$close(endpoint.cast(), mode as c_int, timeout_ns)
            }

            unsafe fn share_memory(&self, endpoint: Handle, id: u64) -> bool {
                let mut shares = 0;
                self.$share(endpoint.cast(), id, &mut shares) == OK && shares != 0
            }

            unsafe fn ep_connect(
                &self,
                endpoint: Handle,
                ids: &[u64],
                timeout_ns: i64,
            ) -> (Code, Vec<(Code, Handle)>) {
                let mut codes = vec![OK; ids.len()];
                let mut remotes = vec![null_mut(); ids.len()];
                let code = self.$connect(
                    endpoint.cast(),
                    ids.len() as c_int,
                    ids.as_ptr(),
                    null(),
                    codes.as_mut_ptr(),
                    remotes.as_mut_ptr(),
                    timeout_ns,
                );
                let remotes = remotes.into_iter().map(|remote| remote.cast());
                (code, codes.into_iter().zip(remotes).collect())
            }

            unsafe fn poll(&self, endpoint: Handle) {
                self.$poll(endpoint.cast());
            }

            unsafe fn mq_init(&self, endpoint: Handle) -> Result<Handle, Code> {
                let mut queue = null_mut();
                let code = self.$mq_init(endpoint.cast(), u64::MAX, null(), 0, &mut queue);
                checked(code, queue.cast())
            }

            unsafe fn mq_finalize(&self, queue: Handle) -> Code {
                self.$mq_finalize(queue.cast())
            }

            $($messages)*

            unsafe fn cancel(&self, request: Handle) -> bool {
                self.$cancel(&mut request.cast()) == OK
            }
        }
    };
}

pub mod psm2 {
    #[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
    pub mod sys {
        include!(concat!(env!("CARGO_MANIFEST_DIR"), "/bindings/psm2.rs"));
    }

    pub use sys::Psm2 as Table;
    use sys::{
        PSM2_EP_CLOSE_FORCE as CLOSE_FORCE, PSM2_EP_CLOSE_GRACEFUL as CLOSE_GRACEFUL,
        PSM2_EP_CLOSE_TIMEOUT as CLOSE_TIMEOUT, PSM2_EP_DEVICE_FAILURE as DEVICE_FAILURE,
        PSM2_EP_NO_DEVICE as NO_DEVICE, PSM2_EP_NO_NETWORK as NO_NETWORK,
        PSM2_EP_NO_PORTS_AVAIL as NO_PORTS_AVAIL, PSM2_EP_NO_RESOURCES as NO_RESOURCES,
        PSM2_EP_OPEN_AFFINITY_SKIP as AFFINITY_SKIP, PSM2_EPID_UNREACHABLE as UNREACHABLE,
        PSM2_TIMEOUT as TIMEOUT, PSM2_TOO_MANY_ENDPOINTS as TOO_MANY_ENDPOINTS,
        PSM2_VERNO_MAJOR as MAJOR, PSM2_VERNO_MINOR as MINOR, psm2_ep_open_opts as OpenOptions,
    };

    use super::super::generation::PSM2 as GENERATION;

    implement! {
        psm2_init, psm2_error_register_handler, psm2_error_get_string, psm2_finalize,
        psm2_ep_num_devunits, psm2_ep_open_opts_get_defaults, psm2_ep_open, psm2_ep_close,
        psm2_ep_epid_share_memory, psm2_ep_connect, psm2_poll, psm2_mq_init, psm2_mq_finalize,
        psm2_mq_cancel;
        psm2_mq_send2, psm2_mq_isend2, psm2_mq_irecv2, psm2_mq_test2, psm2_mq_ipeek_dequeue,
        // The last is never called. A library that has it has the public `psm2_mq_req_user` too.
        psm2_mq_req_free, psm2_mq_ipeek_dequeue_multi;

        #[inline(always)]
        unsafe fn send(&self, queue: Handle, to: Handle, tag: &Tag, from: (*const u8, u32)) -> Code {
            found(&self.psm2_mq_send2)(queue.cast(), to.cast(), 0, raw(tag), from.0.cast(), from.1)
        }

        #[inline]
        unsafe fn isend(
            &self,
            queue: Handle,
            to: Handle,
            tag: &Tag,
            (start, len): (*const u8, u32),
            flags: u32,
            context: usize,
        ) -> Result<Handle, Code> {
            let (queue, to, tag, start) = (queue.cast(), to.cast(), raw(tag), start.cast());
            let (context, mut request) = (without_provenance_mut(context), null_mut());
            let code = self.psm2_mq_isend2(queue, to, flags, tag, start, len, context, &mut request);
            checked(code, request.cast())
        }

        #[inline(always)]
        unsafe fn irecv(
            &self,
            queue: Handle,
            tag: &Tag,
            mask: &Tag,
            (start, len): (*mut u8, u32),
            context: usize,
        ) -> Result<Handle, Code> {
            let (queue, anyone, tag, mask) = (queue.cast(), null_mut(), raw(tag), raw(mask));
            let (start, context, mut it) = (start.cast(), without_provenance_mut(context), MaybeUninit::uninit());
            match found(&self.psm2_mq_irecv2)(queue, anyone, tag, mask, 0, start, len, context, it.as_mut_ptr()) {
                OK => Ok(it.assume_init().cast()),
                code => Err(code),
            }
        }

        #[inline(always)]
        unsafe fn ipeek(&self, queue: Handle) -> Option<(Handle, Status)> {
            let mut request = MaybeUninit::uninit();
            if found(&self.psm2_mq_ipeek_dequeue)(queue.cast(), request.as_mut_ptr()) != OK {
                return None;
            }
            let request = request.assume_init();
            // A request begins with its public part, which is quicker to read than a copy of it.
            let public = &*request.cast::<sys::psm2_mq_req_user>();
            let status = Status {
                tag: read(&public.tag),
                len: public.recv_msglen as usize,
                code: public.error_code,
                context: public.context.addr(),
            };
            Some((request.cast(), status))
        }

        #[inline(always)]
        unsafe fn free(&self, queue: Handle, request: Handle) {
            found(&self.psm2_mq_req_free)(queue.cast(), request.cast());
        }

        #[inline(always)]
        unsafe fn test(&self, request: Handle) -> Option<Status> {
            let mut status = MaybeUninit::zeroed();
            if found(&self.psm2_mq_test2)(&mut request.cast(), status.as_mut_ptr()) != OK {
                return None;
            }
            let status = status.assume_init_ref();
            Some(Status {
                tag: read(&status.msg_tag),
                len: status.nbytes as usize,
                code: status.error_code,
                context: status.context.addr(),
            })
        }
    }

    /// The library only reads a tag that it is given.
    #[inline(always)]
    fn raw(tag: &Tag) -> *mut sys::psm2_mq_tag {
        std::ptr::from_ref(tag).cast_mut().cast()
    }

    #[inline(always)]
    fn read(tag: &sys::psm2_mq_tag) -> Tag {
        // SAFETY: the library fills in these three words of a finished request's tag.
        let words = unsafe { tag.__bindgen_anon_1 };
        Tag::new(
            u64::from(words.tag1) << 32 | u64::from(words.tag0),
            words.tag2,
        )
    }
}

pub mod psm {
    #[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
    mod sys {
        include!(concat!(env!("CARGO_MANIFEST_DIR"), "/bindings/psm.rs"));
    }

    pub use sys::Psm as Table;
    use sys::{
        PSM_EP_CLOSE_FORCE as CLOSE_FORCE, PSM_EP_CLOSE_GRACEFUL as CLOSE_GRACEFUL,
        PSM_EP_CLOSE_TIMEOUT as CLOSE_TIMEOUT, PSM_EP_DEVICE_FAILURE as DEVICE_FAILURE,
        PSM_EP_NO_DEVICE as NO_DEVICE, PSM_EP_NO_NETWORK as NO_NETWORK,
        PSM_EP_NO_PORTS_AVAIL as NO_PORTS_AVAIL, PSM_EP_NO_RESOURCES as NO_RESOURCES,
        PSM_EP_OPEN_AFFINITY_SKIP as AFFINITY_SKIP, PSM_EPID_UNREACHABLE as UNREACHABLE,
        PSM_TIMEOUT as TIMEOUT, PSM_TOO_MANY_ENDPOINTS as TOO_MANY_ENDPOINTS,
        PSM_VERNO_MAJOR as MAJOR, PSM_VERNO_MINOR as MINOR, psm_ep_open_opts as OpenOptions,
    };

    use super::super::generation::PSM as GENERATION;

    implement! {
        psm_init, psm_error_register_handler, psm_error_get_string, psm_finalize,
        psm_ep_num_devunits, psm_ep_open_opts_get_defaults, psm_ep_open, psm_ep_close,
        psm_ep_epid_share_memory, psm_ep_connect, psm_poll, psm_mq_init, psm_mq_finalize,
        psm_mq_cancel;
        psm_mq_send, psm_mq_isend, psm_mq_irecv, psm_mq_ipeek, psm_mq_test;

        #[inline(always)]
        unsafe fn send(&self, queue: Handle, to: Handle, tag: &Tag, from: (*const u8, u32)) -> Code {
            found(&self.psm_mq_send)(queue.cast(), to.cast(), 0, tag.low, from.0.cast(), from.1)
        }

        #[inline]
        unsafe fn isend(
            &self,
            queue: Handle,
            to: Handle,
            tag: &Tag,
            (start, len): (*const u8, u32),
            flags: u32,
            context: usize,
        ) -> Result<Handle, Code> {
            let (queue, to, start) = (queue.cast(), to.cast(), start.cast());
            let (context, mut request) = (without_provenance_mut(context), null_mut());
            let code = self.psm_mq_isend(queue, to, flags, tag.low, start, len, context, &mut request);
            checked(code, request.cast())
        }

        #[inline(always)]
        unsafe fn irecv(
            &self,
            queue: Handle,
            tag: &Tag,
            mask: &Tag,
            (start, len): (*mut u8, u32),
            context: usize,
        ) -> Result<Handle, Code> {
            let (queue, tag, mask, start) = (queue.cast(), tag.low, mask.low, start.cast());
            let (context, mut request) = (without_provenance_mut(context), null_mut());
            let code = found(&self.psm_mq_irecv)(queue, tag, mask, 0, start, len, context, &mut request);
            checked(code, request.cast())
        }

        #[inline(always)]
        unsafe fn ipeek(&self, queue: Handle) -> Option<(Handle, Status)> {
            let (mut request, mut status) = (null_mut(), MaybeUninit::uninit());
            let is_found = found(&self.psm_mq_ipeek)(queue.cast(), &mut request, status.as_mut_ptr()) == OK;
            is_found.then(|| (request.cast(), read(status.assume_init_ref())))
        }

        #[inline(always)]
        unsafe fn free(&self, _: Handle, request: Handle) {
            found(&self.psm_mq_test)(&mut request.cast(), null_mut());
        }

        #[inline(always)]
        unsafe fn test(&self, request: Handle) -> Option<Status> {
            let mut status = MaybeUninit::uninit();
            let is_over = found(&self.psm_mq_test)(&mut request.cast(), status.as_mut_ptr()) == OK;
            is_over.then(|| read(status.assume_init_ref()))
        }
    }

    #[inline(always)]
    fn read(status: &sys::psm_mq_status) -> Status {
        Status {
            tag: Tag::new(status.msg_tag, 0),
            len: status.nbytes as usize,
            code: status.error_code,
            context: status.context.addr(),
        }
    }
}
