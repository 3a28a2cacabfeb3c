//! Which fabric libraries this machine has.

use std::process::Command;

/// Asks the loader's cache and not tagmq, so that a fault in tagmq cannot turn into a skipped test.
pub fn is_installed(transport: &str) -> bool {
    let file = match transport {
        "psm2" => "libpsm2.so.2",
        "psm" => "libpsm_infinipath.so.1",
        "ofi" => "libfabric.so.1",
        "ucx" => "libucp.so.0",
        _ => return true,
    };
    let listing = Command::new("/sbin/ldconfig").arg("-p").output();
    listing.is_ok_and(|listing| String::from_utf8_lossy(&listing.stdout).contains(file))
}

/// Says that this test is skipped, or fails it when `CI` is set.
#[allow(dead_code, reason = "some tests have a way of their own")]
pub fn skip(need: &str) {
    use std::io::Write;
    assert!(std::env::var_os("CI").is_none(), "this test needs {need}");
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    // Not eprintln, whose output the test runner hides.
    let _ = writeln!(std::io::stderr(), "skipped {test}: it needs {need}");
}
