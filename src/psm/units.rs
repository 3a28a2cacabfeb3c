//! Which of a host's adapters a rank tries first.

use std::fs;
use std::path::Path;

use super::endpoint::Options;
use crate::transport::Fault;

/// Local ranks take in turn the units that are not known to be down. The libraries print an error
/// for each unit that they fail to open, even if another then opens.
pub fn choose(options: &Options, units: u32, is_down: impl Fn(u32) -> bool) -> Result<u32, Fault> {
    if let Some(unit) = options.unit.filter(|&unit| unit >= units) {
        return Err(Fault::new(
            format!("the setting psm_unit is {unit}, but this host has no such adapter"),
            format!("set it to auto, or to a number below {units}"),
        ));
    }
    let allowed = options.unit.map_or(0..units, |unit| unit..unit + 1);
    let usable: Vec<_> = allowed.filter(|&unit| !is_down(unit)).collect();
    let turn = (options.local_rank as usize).checked_rem(usable.len());
    turn.map(|turn| usable[turn]).ok_or_else(|| {
        Fault::new(
            "the adapter has no active port",
            "check its cable, the fabric's manager and the setting psm_unit",
        )
    })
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

    fn options(local_rank: u32, unit: Option<u32>) -> Options {
        Options {
            job_key: [0; 16],
            unit,
            port: None,
            local_rank,
            local_ranks: 4,
        }
    }

    #[test]
    fn ranks_take_the_live_units_in_turn() {
        let unit_of = |rank| choose(&options(rank, None), 3, |unit| unit == 1).unwrap();
        assert_eq!([0, 1, 2, 3].map(unit_of), [0, 2, 0, 2]);
    }

    #[test]
    fn units_that_are_down_are_refused() {
        let all = choose(&options(0, None), 2, |_| true).unwrap_err();
        assert!(all.cause.contains("no active port"));
        assert_eq!(choose(&options(0, Some(1)), 2, |unit| unit == 1), Err(all));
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
