//! `Domain::open` is a safe function, so the program's other threads may be doing anything safe.
//!
//! A library is loaded once, so each case has a process of its own.

use std::ffi::{c_char, c_int};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, thread};

use rstest::rstest;
use tagmq::{Domain, Settings};

#[path = "common/libraries.rs"]
mod libraries;

const INSIDE: &str = "TAGMQ_TEST_ALONE";

unsafe extern "C" {
    static environ: *const *const c_char;
}

#[rstest]
fn other_threads_keep_their_environment_and_handlers(
    #[values("ofi", "ucx", "psm2", "psm")] transport: &str,
) {
    if env::var_os(INSIDE).is_none() {
        return run_again_alone(transport);
    }
    let mut settings = Settings::default();
    settings.set("transports", transport).unwrap();
    // SAFETY: no other thread is at work yet.
    let (list, variables) = (unsafe { environ }, Vec::from_iter(env::vars_os()));
    let is_open = AtomicBool::new(false);
    let _domain = thread::scope(|scope| {
        scope.spawn(|| meddle_until(&is_open));
        let domain = Domain::open(&settings);
        is_open.store(true, Ordering::Relaxed);
        domain.unwrap()
    });
    // SAFETY: nothing changes the environment any more.
    let list_now = unsafe { environ };
    assert_eq!(list_now, list, "`setenv` moves the list under its readers");
    assert!(env::vars_os().eq(variables));
}

/// Reads the environment as C does, and installs two handlers in turn.
fn meddle_until(is_open: &AtomicBool) {
    extern "C" fn handler<const NUMBER: c_int>(_: c_int) {
        std::hint::black_box(NUMBER);
    }
    let handlers = [handler::<0>, handler::<1>].map(|handler| handler as libc::sighandler_t);
    let mut installed = libc::SIG_DFL;
    for handler in handlers.into_iter().cycle() {
        let is_last = is_open.load(Ordering::Relaxed);
        // SAFETY: the name is a C string, and the handler does nothing.
        let (variable, replaced) = unsafe {
            let variable = libc::getenv(c"TAGMQ_TEST_ALONE".as_ptr());
            (variable, libc::signal(libc::SIGTERM, handler))
        };
        assert!(!variable.is_null());
        assert_eq!(replaced, installed, "our handler was taken or undone");
        if is_last {
            return;
        }
        installed = handler;
        thread::yield_now();
    }
}

fn run_again_alone(transport: &str) {
    if !libraries::is_installed(transport) {
        return libraries::skip(&format!("the library of {transport}"));
    }
    let mut command = Command::new("timeout");
    command.arg("60").env(INSIDE, "1");
    if transport.starts_with("psm") {
        command.args(["rigs/psm-env", transport]);
    }
    command.arg(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]);
    command.envs(["FI_TCP_IFACE", "UCX_NET_DEVICES"].map(|name| (name, "lo")));
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success() && text.contains("1 passed"),
        "{text}"
    );
}
