//! Which providers to try, and on which device.

use std::env;

use super::library::{Library, Offer};
use super::sys;
use crate::settings::Settings;
use crate::transport::network::Priority;
use crate::transport::network::adapters::{self, Adapters};
use crate::transport::network::system::leads_outside;
use crate::transport::{Fault, Kind};

/// Best first. Each drives one kind of adapter, except `verbs` and `psm3`, which drive many.
const RDMA: [&str; 7] = ["efa", "cxi", "gni", "psm2", "opx", "verbs", "psm3"];
/// `net` has reliable endpoints of its own. From libfabric 1.18 on, its name is `tcp`.
const IP: [&str; 3] = ["net", "tcp", "udp"];
/// These do not leave the host.
const LOCAL: [&str; 2] = ["shm", "sm2"];

/// Groups of core providers. The first of each group that opens is used.
pub fn candidates(settings: &Settings) -> Vec<Vec<String>> {
    if let Some(provider) = &settings.ofi_provider {
        return vec![vec![provider.clone()]];
    }
    let named = named_in(&env::var("FI_PROVIDER").unwrap_or_default());
    // Two users of libpsm2 in one process would each start and stop it.
    let is_psm2_taken = settings.transports.allows(Kind::Psm2);
    let mut rdma = Vec::from_iter(RDMA.map(String::from));
    let has_adapter = Adapters::here() != Adapters::None;
    rdma.retain(|name| named.contains(name) || has_adapter && !(name == "psm2" && is_psm2_taken));
    let mut ip = Vec::from_iter(IP.map(String::from));
    for name in named {
        let group = if RDMA.contains(&&*name) || priority(&name) > Priority::Sockets {
            &mut rdma
        } else {
            &mut ip
        };
        if !group.contains(&name) {
            group.push(name);
        }
    }
    vec![rdma, ip]
}

pub fn priority(provider: &str) -> Priority {
    match core(provider) {
        "udp" => Priority::Datagrams,
        "net" | "tcp" | "sockets" | "shm" | "sm2" => Priority::Sockets,
        // With no active port it runs over sockets.
        "psm3" if Adapters::here() == Adapters::None => Priority::Sockets,
        "verbs" => Priority::Verbs,
        _ => Priority::Rdma,
    }
}

/// The best endpoint that a core provider offers. Of equal adapters, a rank takes one on its own
/// NUMA node.
pub fn best_offer(
    library: &'static Library,
    provider: &str,
    local_rank: u32,
) -> Result<Offer, Fault> {
    let names = [provider]
        .into_iter()
        .chain((provider == "net").then_some("tcp"));
    // Left to register for itself, `ofi_rxm` fails a transfer whose buffer cannot be pinned, and
    // the receiver finds that out too late to say so.
    let first = core(provider) == "verbs";
    let attempts = names.flat_map(|name| [(name, first), (name, !first)]);
    let mut offers = attempts
        .map(|(name, will_register)| library.offers(name, will_register))
        .find(|offers| !offers.is_empty())
        .ok_or_else(|| no_offer(provider))?;
    // That fabric lacks most of what the provider's other one has.
    offers.retain(|offer| offer.fabric() != "efa-direct");
    // The library ignores a name that it does not know, and would use some other interface.
    if let Some((variable, interface)) = interface_setting(provider) {
        offers.retain(|offer| offer.device() == interface);
        if offers.is_empty() {
            return Err(Fault::new(
                format!("{variable} is {interface:?}, but no such interface is up with an address"),
                "name one that `ip address` lists on every host",
            ));
        }
    }
    let best = offers.iter().map(drawbacks).min();
    offers.retain(|offer| Some(drawbacks(offer)) == best);
    offers.dedup_by_key(|offer| offer.device());
    let mut equals = offers.len();
    if priority(provider) > Priority::Sockets {
        // A slow port is usually for management, and another subnet may not reach the peers.
        let fastest = offers.iter().map(Offer::speed).max();
        offers.retain(|offer| Some(offer.speed()) == fastest);
        let subnet = offers.first().map(Offer::fabric);
        offers.retain(|offer| core(provider) != "verbs" || Some(offer.fabric()) == subnet);
        equals = offers.len();
        if offers.iter().any(is_near) {
            offers.retain(is_near);
        }
    }
    // Only these adapters are known to be on one network, so that ranks may take them in turn.
    let turn = match core(provider) {
        "efa" | "cxi" | "verbs" => turn(local_rank as usize, equals, offers.len()),
        _ => 0,
    };
    offers
        .into_iter()
        .nth(turn)
        .ok_or_else(|| no_offer(provider))
}

/// Which of its `near` adapters a rank takes, of `equals` on the host. mpirun may deal ranks out to
/// the sockets in turn, so each round of them is shifted by one.
fn turn(local_rank: usize, equals: usize, near: usize) -> usize {
    (local_rank + local_rank / equals.max(1)) % near.max(1)
}

fn is_near(offer: &Offer) -> bool {
    let address = offer.pci_address();
    let address = address.or_else(|| adapters::pci_address_of(&offer.device()));
    address.is_some_and(|address| adapters::is_near(&address))
}

/// Whether the user confines the provider to certain ports, as a firewall would require.
pub fn has_port_range(provider: &str) -> bool {
    let variable = format!("FI_{}_PORT_LOW_RANGE", core(provider).to_uppercase());
    env::var_os(variable).is_some()
}

/// What counts against an offer, worst first. The library's own order settles ties.
pub fn drawbacks(offer: &Offer) -> [bool; 7] {
    let (provider, device) = (offer.provider(), offer.device());
    let is_ip = priority(&provider) <= Priority::Sockets;
    [
        provider.ends_with("ofi_rxd"),
        provider.contains(';'),
        is_ip && device == "lo",
        is_ip && offer.fabric().starts_with("fe80:"),
        is_ip && !leads_outside(&device),
        offer.address_format() == sys::FI_SOCKADDR_IB,
        offer.address_format() == sys::FI_SOCKADDR_IN6,
    ]
}

/// Either TCP provider obeys the other's variable too, since the choice between them is ours.
fn interface_setting(provider: &str) -> Option<(&'static str, String)> {
    let variables: &[_] = match provider {
        "net" => &["FI_NET_IFACE", "FI_TCP_IFACE"],
        "tcp" => &["FI_TCP_IFACE", "FI_NET_IFACE"],
        "udp" => &["FI_UDP_IFACE", "FI_TCP_IFACE", "FI_NET_IFACE"],
        _ => &[],
    };
    let value = |variable| env::var(variable).ok().filter(|value| !value.is_empty());
    variables
        .iter()
        .find_map(|&variable| Some((variable, value(variable)?)))
}

/// The core providers that a value of `FI_PROVIDER` asks for. The library hides all others.
fn named_in(filter: &str) -> Vec<String> {
    let names = filter
        .split([',', ';'])
        .map(|name| name.trim().to_lowercase());
    let is_core =
        |name: &String| !(name.is_empty() || name.starts_with("ofi_") || LOCAL.contains(&&**name));
    match filter.starts_with('^') {
        true => Vec::new(),
        false => names.filter(is_core).collect(),
    }
}

fn core(provider: &str) -> &str {
    provider.split(';').next().unwrap_or(provider)
}

fn no_offer(provider: &str) -> Fault {
    let cause = format!("libfabric's provider {provider} has no reliable endpoint on this host");
    match env::var("FI_PROVIDER") {
        Ok(filter) => Fault::new(
            format!("{cause} with FI_PROVIDER={filter}"),
            "unset FI_PROVIDER, or set ofi_provider to one that `fi_info -t FI_EP_RDM` lists",
        ),
        Err(_) => Fault::new(
            cause,
            "set ofi_provider to one that `fi_info -t FI_EP_RDM` lists",
        ),
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    fn ranks_share_equal_adapters_evenly(
        #[values(1, 2, 3, 4)] near: usize,
        #[values((1, 1), (2, 1), (2, 2))] (sockets, stride): (usize, usize),
    ) {
        let mut ranks = vec![0; near];
        for rank in (0..).step_by(stride).take(12 * near) {
            ranks[turn(rank, sockets * near, near)] += 1;
        }
        assert_eq!(ranks, vec![12; near]);
    }

    #[rstest]
    #[case("", &[])]
    #[case("^tcp,net", &[])]
    #[case("TCP;ofi_rxm", &["tcp"])]
    #[case("opx,shm,udp", &["opx", "udp"])]
    fn a_filter_names_core_providers(#[case] filter: &str, #[case] expected: &[&str]) {
        assert_eq!(named_in(filter), expected);
    }
}
