//! Opening, connecting and closing.

use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, mem, ptr};

use super::super::address::Address;
use super::super::depth::Depth;
use super::super::device::{self, Chunking, Device, PACKET_SIZE};
use super::super::envelope::CHUNK;
use super::super::library::{
    Calls, Closing, Endpoint, Error, Generation, Library, Naming, Options, Queue, Tag, Trouble,
};
use super::super::link::{PsmLink, PsmLinks};
use super::PsmFabric;
use crate::engine::PeerId;
use crate::sys::proc::{self, ProcessState};
use crate::transport::network::{Abilities, Events, Packing, PoolSizes, Wiring};
use crate::transport::network::{Contact, Priority};
use crate::transport::{Fault, Opening};

/// About where the libraries themselves turn to rendezvous on the wire.
const EAGER: usize = 64 << 10;
/// Through PSM's small shm slots, a chunk is quicker than packets from this size on.
const STAGED_EAGER: usize = 16 << 10;

/// One call connects a whole job, whose hosts start unevenly. Open MPI's own MTL allows as much.
const TIME_FOR_EACH_PEER: Duration = Duration::from_millis(500);
/// How long a running rank waits for new peers before it gets on with its other transports.
const PATIENCE: Duration = Duration::from_millis(200);

/// The connections under way. The library's connect blocks, with its lock, until every peer has
/// answered. So it runs on a thread, and meanwhile the fabric calls nothing and refuses every send.
pub struct Connector {
    timeout: Duration,
    has_connected: bool,
    /// The peers of the call under way.
    running: Vec<PeerId>,
    /// Those that wait for the next call, with their endpoints.
    waiting: Vec<(PeerId, u64)>,
}

impl Connector {
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        !self.running.is_empty()
    }
}

impl<C: Calls> PsmFabric<C> {
    pub fn open(library: Arc<Library<C>>, opening: &Opening<'_>) -> Result<Self, Fault> {
        let settings = opening.settings;
        let remote_ranks = opening.ranks.saturating_sub(opening.local_ranks);
        let pools = device::send_pools(C::GENERATION, remote_ranks);
        let options = Options {
            pools,
            job_key: opening.job_key,
            unit: settings.psm_unit,
            port: settings.psm_port,
            local_rank: opening.local_rank,
            local_ranks: opening.local_ranks,
        };
        let endpoint = Endpoint::open(library, options)?;
        let worker = Box::new(opening.worker);
        let adapter = Device::adapter(C::GENERATION, pools.immediate);
        let shm = Device::shm(C::GENERATION, opening.local_ranks);
        let has_adapter = endpoint.devices().adapter;
        let abilities = Abilities {
            name: name(C::GENERATION, has_adapter, endpoint.id(), opening.job_key),
            priority: Priority::Native,
            packet_size: PACKET_SIZE,
            eager: match (has_adapter, shm.has_room_for_chunks, shm.chunking) {
                (false, true, Chunking::Staged) => STAGED_EAGER,
                _ => EAGER,
            },
            packing: Packing::Never,
            window: adapter.terms.outgoing as usize,
            tag_bits: CHUNK.trailing_zeros(),
            wiring: Wiring::Apart((!has_adapter).then_some(Ipv4Addr::LOCALHOST.into())),
            connects_on_first_use: false,
            needs_goodbye: false,
            hides_resets: false,
            has_slow_packets: C::GENERATION.mtu < PACKET_SIZE,
            remedy: "check the fabric, or set transports to shm,ofi to run without it".into(),
        };
        let address = Address {
            endpoint: endpoint.id(),
            window: shm.terms.incoming,
            process: std::process::id(),
            landmark: ptr::from_ref(&worker.0).expose_provenance() as u64,
        };
        let (tag, mask) = (Tag::default(), Tag::new(CHUNK, 0));
        let mut queue = Queue::open(endpoint)?.with_inbox(tag, mask);
        queue.refill(0).map_err(no_receive)?;
        Ok(Self {
            queue,
            abilities,
            worker,
            address,
            adapter,
            shm,
            single_copy: settings.single_copy != Some(false),
            connector: Connector {
                timeout: settings.connect_timeout,
                has_connected: false,
                running: Vec::new(),
                waiting: Vec::new(),
            },
            // The rest is left for credit, and for the library's own rendezvous.
            pools: PoolSizes {
                descriptors: pools.descriptors / 4 * 3,
                buffers: pools.buffers / 8 * 7,
            },
            links: PsmLinks::default(),
            depth: Depth::new(),
            refused: Vec::new(),
            cancelled: Vec::new(),
            broken: Vec::new(),
        })
    }

    /// The first call has no traffic to hold up, so it waits for its outcome. If a later one takes
    /// long, a poll reports its failure instead.
    pub(super) fn add_links(&mut self, contacts: &[Contact<'_>]) -> Result<(), (PeerId, Fault)> {
        let decode = |contact: &Contact<'_>| match Address::decode(contact.address) {
            Ok(address) if address.endpoint == self.address.endpoint => Err(Fault::new(
                "the library gave it the same id as this rank",
                "unset MPI_LOCALRANKID, or give each rank on a host its own",
            )),
            decoded => decoded,
        };
        let decode = |contact| decode(contact).map_err(|fault| (contact.peer, fault));
        let addresses: Vec<_> = contacts.iter().map(decode).collect::<Result<_, _>>()?;
        for (contact, address) in contacts.iter().zip(addresses) {
            let link = match self.queue.endpoint().shares_memory(address.endpoint) {
                true => {
                    let can_move = !C::GENERATION.shm_reads_sender
                        || (self.single_copy && address.is_readable(contact.worker));
                    let takes_chunks = can_move && self.shm.has_room_for_chunks;
                    let mut device = self.shm;
                    device.terms.outgoing = address.window;
                    PsmLink::new(contact.worker, address, device, takes_chunks)
                }
                false => PsmLink::new(contact.worker, address, self.adapter, true),
            };
            self.links.insert(contact.peer, link);
            self.connector
                .waiting
                .push((contact.peer, address.endpoint));
        }
        if self.connector.is_busy() {
            return Ok(());
        }
        let is_first = !mem::replace(&mut self.connector.has_connected, true);
        self.start_connecting();
        let outcome = self.finish_connecting(if is_first { Duration::MAX } else { PATIENCE });
        outcome.map_err(|(_, culprit, fault)| (culprit, fault))
    }

    #[cold]
    pub(super) fn poll_connector(&mut self, events: &mut impl Events) -> bool {
        if let Err((peers, _, fault)) = self.finish_connecting(Duration::ZERO) {
            for peer in peers {
                events.broken(peer, fault.clone());
            }
        }
        let is_over = !self.connector.is_busy();
        if is_over {
            self.discard_refused();
            self.start_connecting();
        }
        is_over
    }

    fn start_connecting(&mut self) {
        let (peers, ids): (Vec<_>, Vec<_>) = self.connector.waiting.drain(..).unzip();
        if !peers.is_empty() {
            let timeout = TIME_FOR_EACH_PEER * peers.len() as u32;
            let timeout = timeout.max(self.connector.timeout);
            self.queue.endpoint().start_connecting(ids, timeout);
            self.connector.running = peers;
        }
    }

    /// An error has all the peers of the call, and the one at fault.
    fn finish_connecting(&mut self, wait: Duration) -> Result<(), (Vec<PeerId>, PeerId, Fault)> {
        let Some(outcome) = self.queue.endpoint().finish_connecting(wait) else {
            return Ok(());
        };
        let peers = mem::take(&mut self.connector.running);
        let remotes = match outcome {
            Ok(remotes) => remotes,
            Err((place, error)) => {
                let culprit = peers[place];
                return Err((peers, culprit, not_connected(C::GENERATION, &error)));
            }
        };
        for (peer, remote) in peers.into_iter().zip(remotes) {
            if let Some(link) = self.links.get_mut(peer) {
                link.remote = Some(remote);
            }
        }
        Ok(())
    }

    pub(super) fn close_endpoint(mut self, deadline: Instant) -> bool {
        let endpoint = self.queue.endpoint();
        // With an adapter, a dead peer's id and file may already be another job's.
        let files = endpoint.files().filter(|_| !endpoint.devices().adapter);
        let closing = self.queue.close(deadline);
        tracing::debug!(?closing, "closed {}", C::GENERATION.kind);
        if let Some(files) = files.filter(|_| closing != Closing::Graceful) {
            let peers = self.links.iter().map(|link| link.address);
            for peer in peers.filter(|peer| !is_running(peer.process)) {
                files.remove(peer.endpoint);
            }
        }
        closing == Closing::Graceful
    }
}

/// Ranks whose names for the fabric differ choose another route. The libraries connect only
/// endpoints of one job key, except over PSM2's shm device. With the adapter, PSM2 aborts on meeting
/// a peer of another subnet. Without it, they reach only processes that see the same `/dev/shm`.
fn name(generation: &Generation, has_adapter: bool, id: u64, job_key: [u8; 16]) -> String {
    let mut name = generation.kind.name().to_owned();
    if !has_adapter {
        let boot = proc::boot_id();
        let mount = fs::metadata("/dev/shm").map_or(0, |folder| folder.dev());
        name += &format!("/shm-{boot:.8}-{mount:x}");
    } else if let subnet @ 1.. = (generation.subnet)(id) {
        name += &format!("/subnet-{subnet:x}");
    }
    if has_adapter || generation.shm_naming == Naming::PerJob {
        // The name is shown to users and in logs, where the key itself does not belong.
        name += &format!("/job-{:08x}", crc32fast::hash(&job_key));
    }
    name
}

fn not_connected(generation: &Generation, error: &Error) -> Fault {
    let kind = generation.kind;
    match error.trouble {
        Trouble::SameAdapter => Fault::new(
            format!("{kind} does not connect two processes through one adapter ({error})"),
            format!(
                "set transports to shm,{kind}, or to shm,ofi between containers on one machine"
            ),
        ),
        _ => Fault::new(
            format!("{kind} could not connect to it ({error})"),
            "check that it is running and on the same fabric, or raise connect_timeout",
        ),
    }
}

#[cold]
pub fn no_receive(error: Error) -> Fault {
    let cause = format!("no receive could be posted ({error})");
    Fault::new(cause, "check the host's free memory")
}

/// A stopped process does not count: it is likely to be killed, and so never to clear up.
fn is_running(process: u32) -> bool {
    ProcessState::of(process) == ProcessState::Running
}
