//! Whether a host's adapters are worth trying to open.

use std::fs;
use std::path::Path;

use crate::transport::Fault;

/// Checks the unit that the user chose, or else that some unit is up. The choice among them is the
/// library's, which knows the rank's NUMA node and the free contexts.
pub fn check(chosen: Option<u32>, units: u32, is_down: impl Fn(u32) -> bool) -> Result<(), Fault> {
    if let Some(unit) = chosen.filter(|&unit| unit >= units) {
        return Err(Fault::new(
            format!("the setting psm_unit is {unit}, but this host has no such adapter"),
            format!("set it to auto, or to a number below {units}"),
        ));
    }
    match chosen.map_or(0..units, |unit| unit..unit + 1).all(is_down) {
        true => Err(Fault::new(
            "the adapter has no active port",
            "check its cable, the fabric's manager and the setting psm_unit",
        )),
        false => Ok(()),
    }
}

/// Whether the adapter with this folder in sysfs shows ports, and none of them active.
pub fn is_down(adapter: &Path) -> bool {
    let ports = fs::read_dir(adapter.join("ports")).into_iter().flatten();
    let state = |port: fs::DirEntry| fs::read_to_string(port.path().join("state")).ok();
    let states: Vec<_> = ports.flatten().filter_map(state).collect();
    !states.is_empty() && !states.iter().any(|state| state.contains("ACTIVE"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_that_are_down_are_refused() {
        assert_eq!(check(None, 2, |unit| unit == 0), Ok(()));
        let all = check(None, 2, |_| true).unwrap_err();
        assert!(all.cause.contains("no active port"));
        assert_eq!(check(Some(1), 2, |unit| unit == 1), Err(all));
    }

    #[test]
    fn only_an_adapter_whose_every_port_says_so_is_down() {
        let adapter = tempfile::tempdir().unwrap();
        assert!(!is_down(adapter.path()));
        for (port, state, expected) in [("1", "1: DOWN\n", true), ("2", "4: ACTIVE\n", false)] {
            let port = adapter.path().join("ports").join(port);
            fs::create_dir_all(&port).unwrap();
            fs::write(port.join("state"), state).unwrap();
            assert_eq!(is_down(adapter.path()), expected);
        }
    }
}
