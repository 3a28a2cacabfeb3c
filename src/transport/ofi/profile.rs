//! What one provider can do, and the sizes that suit it.

use std::net::{IpAddr, SocketAddr};

use super::endpoint::{Endpoint, Wishes};
use super::library::Offer;
use super::queue::Waiting;
use super::{choice, sys};
use crate::transport::network::FRAME_LEN;
use crate::transport::network::Priority;
use crate::transport::network::{Abilities, Packing, Wiring};

/// `ofi_rxm` sends no more than this without a rendezvous of its own.
const PACKET_SIZE: usize = 16 << 10;
/// Straight over TCP, copying this much costs less than the round trip of a rendezvous.
const TCP_PACKET_SIZE: usize = (64 << 10) + FRAME_LEN;
const EAGER: usize = 64 << 10;
const LARGEST_CHUNK: usize = 1 << 30;
/// A small part of any provider's send queue, which all peers share.
const WINDOW: usize = 64;

/// A packet that is half sent holds a receive, so each peer in use adds one. Fewer stay warmer.
const FEWEST_RECEIVES: usize = 8;
const FEWEST_RDMA_RECEIVES: usize = 32;
const MOST_RECEIVES: usize = 128;
/// Providers search tagged receives one by one. Further transfers wait for a slot.
const MOST_CHUNK_RECEIVES: usize = 128;

/// The limits of one open endpoint.
pub struct Profile {
    pub abilities: Abilities,
    pub chunk_size: usize,
    /// Packets up to this size are injected.
    pub inject_size: usize,
    /// Whether a packet that has been posted is the adapter's to deliver, with no more polling.
    pub is_posting_enough: bool,
    /// Whether a large message is read from its sender's memory.
    pub can_read: bool,
    pub fewest_receives: usize,
    pub most_receives: usize,
    pub most_chunk_receives: usize,
}

pub fn wishes(offer: &Offer, ranks: u32) -> Wishes {
    Wishes {
        mr_mode: offer.domain().mr_mode as u32,
        waiting: match &*offer.provider() {
            "net" => Waiting::Set,
            "tcp" | "tcp;ofi_rxm" | "verbs;ofi_rxm" => Waiting::Queue,
            // These need polling for their own timers, or pay for a wait object on every message.
            _ => Waiting::Polling,
        },
        peers: ranks as usize,
    }
}

impl Profile {
    pub fn of(endpoint: &Endpoint) -> Self {
        let offer = endpoint.offer();
        let (provider, attributes) = (offer.provider(), offer.endpoint());
        let priority = choice::priority(&provider);
        let is_rdma = priority > Priority::Sockets;
        // `ofi_rxd` never gives back a buffer whose peer has died, so it gets none of the user's.
        let is_emulated = attributes.protocol == sys::FI_PROTO_RXD;
        let packet_size = if matches!(&*provider, "net" | "tcp") {
            TCP_PACKET_SIZE
        } else if is_emulated {
            // Longer messages overflow the socket, and it can then stall in resending their parts.
            offer.inject_size().clamp(256, PACKET_SIZE)
        } else {
            PACKET_SIZE.min(attributes.max_msg_size)
        };
        let own = socket_address(offer.address_format(), endpoint.name());
        let wiring = match own {
            Some(own) if !is_rdma && choice::has_port_range(&provider) => Wiring::Port(own),
            Some(own) if !is_rdma => Wiring::Ip(own.ip()),
            _ => Wiring::Apart(own.map(|own| own.ip())),
        };
        // Hosts whose adapters have different kinds of address then fall back on TCP.
        let family = match offer.address_format() {
            sys::FI_SOCKADDR_IB => "/ib",
            sys::FI_SOCKADDR_IN6 if is_rdma => "/ipv6",
            _ => "",
        };
        let remedy = match is_rdma {
            true => {
                "check the RDMA network and ulimit -l, or use TCP by setting ofi_provider to tcp"
            }
            false => "choose an interface that all hosts share with FI_TCP_IFACE or FI_UDP_IFACE",
        };
        tracing::debug!(provider, device = offer.device(), ?own, "opened libfabric");
        let most_receives = MOST_RECEIVES.min(offer.receive_depth().div_ceil(2));
        let (packing, fewest_receives) = match is_rdma {
            true => (Packing::WhenBlocked, FEWEST_RDMA_RECEIVES),
            false => (Packing::InBursts, FEWEST_RECEIVES),
        };
        Self {
            abilities: Abilities {
                name: format!("ofi/{provider}{family}"),
                priority,
                packet_size,
                eager: EAGER,
                packing,
                window: WINDOW,
                tag_bits: match is_emulated {
                    true => 0,
                    false => u64::BITS - attributes.mem_tag_format.leading_zeros() % u64::BITS,
                },
                wiring,
                connects_on_first_use: !matches!(&*provider, "psm2" | "psm3" | "opx"),
                needs_goodbye: false,
                hides_resets: matches!(&*provider, "net" | "tcp") || provider.ends_with("ofi_rxm"),
                has_slow_packets: false,
                remedy: remedy.into(),
            },
            chunk_size: LARGEST_CHUNK.min(attributes.max_msg_size),
            // Over sockets an injected message can stay in the provider until it is polled.
            inject_size: match is_rdma && !is_emulated {
                true => offer.inject_size(),
                false => 0,
            },
            is_posting_enough: provider == "verbs;ofi_rxm",
            can_read: offer.can_read(),
            fewest_receives: fewest_receives.min(most_receives),
            most_receives,
            most_chunk_receives: MOST_CHUNK_RECEIVES.min(offer.receive_depth() / 2),
        }
    }
}

/// The IP address in an endpoint's name, if the provider has such names.
fn socket_address(format: u32, name: &[u8]) -> Option<SocketAddr> {
    use libc::{sockaddr_in, sockaddr_in6};
    use std::mem::offset_of;
    fn field<const N: usize>(name: &[u8], offset: usize) -> Option<[u8; N]> {
        name.get(offset..)?.first_chunk().copied()
    }
    if ![sys::FI_SOCKADDR, sys::FI_SOCKADDR_IN, sys::FI_SOCKADDR_IN6].contains(&format) {
        return None;
    }
    let family = u16::from_ne_bytes(field(name, offset_of!(sockaddr_in, sin_family))?);
    let port = u16::from_be_bytes(field(name, offset_of!(sockaddr_in, sin_port))?);
    let host: IpAddr = match family.into() {
        libc::AF_INET => field::<4>(name, offset_of!(sockaddr_in, sin_addr))?.into(),
        libc::AF_INET6 => field::<16>(name, offset_of!(sockaddr_in6, sin6_addr))?.into(),
        _ => return None,
    };
    Some(SocketAddr::new(host, port))
}
