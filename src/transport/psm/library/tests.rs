//! Failures that the real libraries cannot be made to show, injected through the loaded table.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{env, mem, ptr, thread};

use super::calls::{Calls, Code, SendPools};
use super::endpoint::Closing;
use super::process::Slot;
use super::tables::psm2::sys::*;
use super::{Endpoint, Library, Options, Psm2, Queue};
use crate::transport::Fault;

/// What the injected functions will answer, and what they have been asked.
#[derive(Default)]
struct Script {
    init: Code,
    major: Option<c_int>,
    /// One answer for each attempt, after which they succeed.
    opens: Vec<Code>,
    mq_init: Code,
    close: Code,
    close_takes: Duration,
    calls: Vec<String>,
    handler: psm2_ep_errhandler_t,
}

static SCRIPT: Mutex<Option<Script>> = Mutex::new(None);

fn called(name: impl Into<String>, answer: impl FnOnce(&mut Script) -> Code) -> Code {
    let mut script = SCRIPT.lock().unwrap();
    let script = script.as_mut().unwrap();
    script.calls.push(name.into());
    answer(script)
}

fn calls() -> Vec<String> {
    mem::take(&mut SCRIPT.lock().unwrap().as_mut().unwrap().calls)
}

extern "C" fn init(major: *mut c_int, _: *mut c_int) -> Code {
    called("init", |script| {
        // SAFETY: the caller passes its own variable.
        script.major.inspect(|&found| unsafe { *major = found });
        script.init
    })
}

extern "C" fn register(_: psm2_ep_t, handler: psm2_ep_errhandler_t) -> Code {
    SCRIPT.lock().unwrap().as_mut().unwrap().handler = handler;
    PSM2_OK
}

extern "C" fn finalize() -> Code {
    called("finalize", |_| PSM2_OK)
}

extern "C" fn two_units(units: *mut u32) -> Code {
    // SAFETY: the caller passes its own variable.
    unsafe { *units = 2 };
    PSM2_OK
}

extern "C" fn defaults(options: *mut psm2_ep_open_opts) -> Code {
    // SAFETY: the caller passes its own variable.
    unsafe { ((*options).unit, (*options).affinity) = (-1, PSM2_EP_OPEN_AFFINITY_SET as c_int) };
    PSM2_OK
}

extern "C" fn open(
    _: *const u8,
    options: *const psm2_ep_open_opts,
    endpoint: *mut psm2_ep_t,
    _: *mut u64,
) -> Code {
    // SAFETY: the caller passes its own variables.
    let options = unsafe {
        *endpoint = (&raw const SCRIPT).cast_mut().cast();
        *options
    };
    assert_eq!(options.affinity, PSM2_EP_OPEN_AFFINITY_SKIP as c_int);
    assert_eq!((options.senddesc_num, options.sendbufs_num), (5000, 2000));
    assert!(env::var_os("PSM2_DEVICES").is_some() && env::var_os("MPI_LOCALNRANKS").is_some());
    let name = format!("open {}:{}", options.unit, options.port);
    called(name, |script| match script.opens.is_empty() {
        true => PSM2_OK,
        false => script.opens.remove(0),
    })
}

extern "C" fn close(_: psm2_ep_t, mode: c_int, _: i64) -> Code {
    let mut takes = Duration::ZERO;
    let code = called(["close", "force"][mode as usize], |script| {
        takes = script.close_takes;
        script.close
    });
    thread::sleep(takes);
    code
}

extern "C" fn mq_init(
    _: psm2_ep_t,
    _: u64,
    _: *const psm2_optkey,
    _: c_int,
    _: *mut psm2_mq_t,
) -> Code {
    called("mq_init", |script| script.mq_init)
}

extern "C" fn mq_finalize(_: psm2_mq_t) -> Code {
    called("mq_finalize", |_| PSM2_OK)
}

/// A library of its own for one test. Tests take turns, as the script is shared.
struct Rig {
    slot: Slot<Psm2>,
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    fn new(script: Script) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        *SCRIPT.lock().unwrap() = Some(script);
        let slot = Slot::new();
        Self { slot, _turn }
    }

    fn library(&self) -> Result<Arc<Library<Psm2>>, Fault> {
        self.slot.get_or_start(|| {
            let mut table = Psm2::load()?;
            table.psm2_init = Ok(init);
            table.psm2_error_register_handler = Ok(register);
            table.psm2_finalize = Ok(finalize);
            table.psm2_ep_num_devunits = Ok(two_units);
            table.psm2_ep_open_opts_get_defaults = Ok(defaults);
            table.psm2_ep_open = Ok(open);
            table.psm2_ep_close = Ok(close);
            table.psm2_mq_init = Ok(mq_init);
            table.psm2_mq_finalize = Ok(mq_finalize);
            Ok(table)
        })
    }

    fn open_with(&self, options: Options) -> Result<Queue<Psm2, ()>, Fault> {
        Queue::open(Endpoint::open(self.library()?, options)?)
    }

    fn open(&self) -> Queue<Psm2, ()> {
        self.open_with(FOURTH_RANK).unwrap()
    }

    fn fault(&self, options: Options) -> String {
        self.open_with(options).err().unwrap().to_string()
    }
}

const FOURTH_RANK: Options = Options {
    pools: SendPools {
        descriptors: 5000,
        buffers: 2000,
        immediate: 128,
    },
    job_key: [1; 16],
    unit: None,
    port: None,
    local_rank: 3,
    local_ranks: 4,
};

fn failing_opens(opens: &[Code]) -> Rig {
    Rig::new(Script {
        opens: opens.into(),
        ..Script::default()
    })
}

fn soon() -> Instant {
    Instant::now() + Duration::from_millis(500)
}

#[test]
fn the_library_starts_once_and_is_finalized_after_its_last_user() {
    let rig = Rig::new(Script::default());
    let variable = env::var_os("PSM2_DEVICES");
    assert_eq!(rig.open().close(soon()), Closing::Graceful);
    let opened = ["open -1:0", "mq_init"];
    assert_eq!(
        calls(),
        ["init", opened[0], opened[1], "mq_finalize", "close"]
    );
    let second = rig.open();
    rig.slot.release();
    assert_eq!(calls(), opened);
    drop(second);
    assert_eq!(calls(), ["mq_finalize", "force", "finalize"]);
    assert_eq!(env::var_os("PSM2_DEVICES"), variable);
}

#[test]
fn a_failed_start_is_neither_retried_nor_finalized() {
    let rig = Rig::new(Script {
        init: PSM2_INTERNAL_ERR,
        ..Script::default()
    });
    let first = rig.fault(FOURTH_RANK);
    assert!(
        first.contains("did not start") && first.contains("hfi1"),
        "{first}"
    );
    assert_eq!(rig.fault(FOURTH_RANK), first);
    rig.slot.release();
    assert_eq!(calls(), ["init"]);
}

#[test]
fn a_stand_in_for_the_other_generation_is_refused() {
    let rig = Rig::new(Script {
        major: Some(3),
        ..Script::default()
    });
    assert!(rig.fault(FOURTH_RANK).contains("stand-in"));
    assert_eq!(calls(), ["init", "finalize"]);
}

#[test]
fn a_unit_that_the_user_chose_is_the_only_one_tried() {
    let rig = failing_opens(&[PSM2_EP_NO_NETWORK]);
    let on_unit = |unit| Options {
        unit: Some(unit),
        port: Some(2),
        ..FOURTH_RANK
    };
    assert!(rig.fault(on_unit(0)).contains("port is active"));
    assert!(rig.fault(on_unit(2)).contains("psm_unit is 2"));
    assert_eq!(calls(), ["init", "open 0:2"]);
}

#[test]
fn running_out_of_contexts_names_the_remedy() {
    let rig = failing_opens(&[PSM2_EP_NO_PORTS_AVAIL]);
    let fault = rig.fault(FOURTH_RANK);
    assert!(fault.contains("no hardware context"), "{fault}");
    assert!(fault.contains("run fewer ranks"), "{fault}");
    rig.slot.release();
    assert_eq!(calls(), ["init", "open -1:0", "finalize"]);
}

#[test]
fn a_queue_that_fails_to_open_releases_the_rest_in_reverse() {
    let rig = Rig::new(Script {
        mq_init: PSM2_NO_MEMORY,
        ..Script::default()
    });
    assert!(rig.fault(FOURTH_RANK).contains("matched queue"));
    rig.slot.release();
    assert_eq!(
        calls(),
        ["init", "open -1:0", "mq_init", "force", "finalize"]
    );
}

#[test]
fn an_adapter_that_dies_is_reported_once_with_the_remedy() {
    let rig = Rig::new(Script::default());
    let mut queue = rig.open();
    assert_eq!(queue.endpoint().take_failure(), None);
    let handler = SCRIPT.lock().unwrap().as_ref().unwrap().handler.unwrap();
    let (endpoint, text) = (queue.endpoint().handle.cast(), c"Hardware error".as_ptr());
    // SAFETY: the handler reads only the text.
    unsafe { handler(endpoint, PSM2_EP_DEVICE_FAILURE, text, ptr::null_mut()) };
    super::complaint::take();
    let fault = queue.endpoint().take_failure().unwrap();
    assert!(
        fault.cause.contains("has failed (Hardware error)"),
        "{fault}"
    );
    assert!(fault.remedy.contains("hfi1"), "{fault}");
    assert_eq!(queue.endpoint().take_failure(), None);
}

#[test]
fn a_close_that_times_out_is_forced_and_not_repeated() {
    let rig = Rig::new(Script {
        close: PSM2_TIMEOUT,
        ..Script::default()
    });
    assert_eq!(rig.open().close(soon()), Closing::Forced);
    rig.slot.release();
    assert_eq!(calls()[3..], ["mq_finalize", "close", "finalize"]);
}

#[test]
fn a_close_that_hangs_is_left_behind_with_the_library() {
    let rig = Rig::new(Script {
        close_takes: Duration::MAX,
        ..Script::default()
    });
    assert_eq!(rig.open().close(Instant::now()), Closing::Abandoned);
    assert!(rig.fault(FOURTH_RANK).contains("still waiting"));
    rig.slot.release();
    assert_eq!(calls()[3..], ["mq_finalize", "force"]);
}
