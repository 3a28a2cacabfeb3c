//! The settings that tagmq gives libfabric where the user has given none.

use std::env;

use crate::sys::Variables;
use crate::transport::{Kind, Opening};

/// `ofi_rxm` asks the adapter for a completion queue of 256 entries for each rank of its universe.
/// The least leaves room for peers that join later, and the most is what adapters allow.
const SMALLEST_UNIVERSE: u32 = 100;
const LARGEST_UNIVERSE: u32 = 16_000;

/// Over `verbs`, `ofi_rxm` posts 2 MiB of receives for each peer, or 64 MiB for all together.
const FEWEST_PEERS_SHARING: u32 = 32;

/// What libfabric reads once, as it starts.
pub fn for_start(ranks: u32) -> Variables {
    let variables = Variables::for_loading()
        // When a socket is full, the TCP providers would keep a message in a buffer of their own
        // and call it sent, though it then moves only when polled.
        .unless_set("FI_NET_STAGING_SBUF_SIZE", 0)
        .unless_set("FI_TCP_STAGING_SBUF_SIZE", 0)
        .unless_set(
            "FI_UNIVERSE_SIZE",
            ranks.clamp(SMALLEST_UNIVERSE, LARGEST_UNIVERSE),
        )
        // A burst beyond our posted receives is unexpected to `cxi`, which in hardware alone aborts
        // when it has no room for more.
        .unless_set("FI_CXI_RX_MATCH_MODE", "hybrid");
    // On an old kernel `efa` aborts at a fork without this, and at its start if it has huge pages too.
    match env::var("FI_EFA_USE_HUGE_PAGE").is_ok_and(|value| is_on(&value)) {
        true => variables,
        false => variables.unless_set("FI_EFA_FORK_SAFE", 1),
    }
}

/// What the providers that are candidates read as they open.
pub fn for_opening(opening: &Opening<'_>, is_candidate: impl Fn(&str) -> bool) -> Variables {
    let mut variables = Variables::default();
    let neighbours = match opening.settings.transports.allows(Kind::Shm) {
        true => opening.local_ranks,
        false => 1,
    };
    if opening.ranks.saturating_sub(neighbours) >= FEWEST_PEERS_SHARING && is_candidate("verbs") {
        variables = variables.unless_set("FI_OFI_RXM_USE_SRX", 1);
    }
    if is_candidate("opx") {
        let key = u128::from_be_bytes(opening.job_key);
        variables = variables.unless_set("FI_OPX_UUID", format!("{key:032x}"));
    }
    variables
}

/// As libfabric reads a switch.
fn is_on(value: &str) -> bool {
    ["1", "true", "yes", "on"]
        .iter()
        .any(|word| value.trim().eq_ignore_ascii_case(word))
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;
    use crate::settings::Settings;
    use crate::sys::start_library;
    use crate::transport::WorkerId;

    #[rstest]
    #[case(2, "100")]
    #[case(4096, "4096")]
    #[case(1 << 20, "16000")]
    fn the_library_starts_with_a_universe_that_suits_the_job(
        #[case] ranks: u32,
        #[case] size: &str,
    ) {
        let names = [
            "FI_UNIVERSE_SIZE",
            "FI_EFA_FORK_SAFE",
            "FI_CXI_RX_MATCH_MODE",
        ];
        let seen = start_library(for_start(ranks), || {
            names.map(|name| env::var(name).unwrap())
        });
        assert_eq!(seen, [size, "1", "hybrid"]);
    }

    #[rstest]
    #[case(128, 128, false)]
    #[case(62, 31, false)]
    #[case(64, 32, true)]
    fn only_peers_on_other_hosts_count_towards_a_shared_queue(
        #[case] ranks: u32,
        #[case] local_ranks: u32,
        #[case] is_shared: bool,
    ) {
        let opening = Opening {
            settings: &Settings::default(),
            worker: WorkerId(1),
            job_key: [0; 16],
            ranks,
            local_rank: 0,
            local_ranks,
            is_oversubscribed: false,
        };
        let variables = for_opening(&opening, |name| name == "verbs");
        let seen = start_library(variables, || env::var("FI_OFI_RXM_USE_SRX"));
        assert_eq!(seen.is_ok(), is_shared);
    }
}
