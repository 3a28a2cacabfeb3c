//! What only UCX can get wrong. `networks.rs` holds the cases that all networks share.
//!
//! UCX reads its variables and takes signals once, so each case has a process of its own.

use std::mem::MaybeUninit;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, ptr, thread};

use rstest::rstest;
use tagmq::Settings;
use tagmq::internals::Region;
use tagmq::internals::engine::{Flow, Handoff, Header, Listener, Loss, Moved, PeerId, TransferId};
use tagmq::internals::transport::network::{self, Contact, Network, Priority, Wakeup};
use tagmq::internals::transport::{Fault, Kind, Opening, WorkerId};

#[path = "common/libraries.rs"]
mod libraries;

const PEER: PeerId = PeerId(1);

#[test]
fn opening_and_traffic_leave_the_process_as_found() {
    alone(&[], || {
        let before = (signal_handlers(), signal_stack(), mapping_code());
        let environment: Vec<_> = env::vars_os().collect();
        let [mut left, mut right] = Side::pair();
        assert_eq!(left.network.priority(), Priority::Sockets);
        left.greet(&mut right);
        assert_eq!(before, (signal_handlers(), signal_stack(), mapping_code()));
        assert!(env::vars_os().eq(environment));
    });
}

#[test]
fn the_user_can_ask_for_signal_handlers_but_not_for_memory_hooks() {
    alone(&["UCX_HANDLE_ERRORS=bt", "UCX_MEM_EVENTS=y"], || {
        let (handlers, code) = (signal_handlers(), mapping_code());
        let _open = Side::pair();
        let kept = |signal: i32| handlers[signal as usize] == signal_handlers()[signal as usize];
        assert!(!kept(libc::SIGSEGV) && kept(libc::SIGHUP));
        assert_eq!(code, mapping_code());
    });
}

#[rstest]
#[case::device("UCX_NET_DEVICES=nonesuch", "nonesuch")]
#[case::transports("UCX_TLS=self", "no network device")]
#[case::value("UCX_ZCOPY_THRESH=soon", "soon")]
fn a_variable_that_prevents_opening_is_explained(#[case] variable: &str, #[case] clue: &str) {
    alone(&[variable], || {
        let fault = open(WorkerId::random()).err().expect("a fault");
        assert!(fault.cause.contains(clue), "{fault}");
        assert!(fault.remedy.contains("UCX_*"), "{fault}");
    });
}

/// A full socket takes part of a record, and UCX would call that record sent.
#[rstest]
fn a_record_called_safe_needs_no_more_polling(#[values(24, 1001, 7001, 60_001)] len: usize) {
    alone(&["UCX_TCP_SNDBUF=128k", "UCX_TCP_RCVBUF=128k"], || {
        let [mut left, mut right] = Side::pair();
        left.greet(&mut right);
        for _ in 0..3 {
            // The acknowledgement in this record lets the next ones skip their proof.
            right.send(0);
            let mut safe = right.heard.records;
            left.poll();
            while left.send_safely(len) {
                safe += 1;
            }
            wait(|| right.poll().records >= safe);
            wait(|| {
                (right.poll().held, left.poll().held) == (0, 0) && right.heard.records == left.sent
            });
        }
    });
}

#[test]
fn a_record_wakes_a_sleeper() {
    alone(&[], || {
        let [mut left, mut right] = Side::pair();
        left.greet(&mut right);
        let mut wakeup = Wakeup::Busy;
        wait(|| {
            left.poll();
            right.poll();
            wakeup = right.network.arm();
            wakeup != Wakeup::Busy
        });
        let Wakeup::Descriptor(fd) = wakeup else {
            panic!("UCX gave no wait object");
        };
        assert_eq!(left.send(8), Handoff::Inline);
        let (events, revents) = (libc::POLLIN, 0);
        let mut asked = libc::pollfd {
            fd,
            events,
            revents,
        };
        // SAFETY: the call fills in only this one entry.
        assert_eq!(unsafe { libc::poll(&mut asked, 1, 20_000) }, 1);
        wait(|| right.poll().records == 2);
    });
}

#[test]
fn a_peer_may_die_while_its_socket_is_full() {
    alone(&[], || {
        let [mut left, mut right] = Side::pair();
        left.greet(&mut right);
        while left.send_safely(60_001) {}
        right.send(8);
        drop(right);
        wait(|| left.poll().loss.is_some());
    });
}

#[test]
fn a_peer_that_only_sent_is_seen_to_die() {
    alone(&[], || {
        let [mut left, mut right] = Side::pair();
        left.greet(&mut right);
        drop(left);
        wait(|| right.poll().loss.is_some());
        let loss = right.heard.loss;
        let is_death = matches!(&loss, Some(Loss::Failed(why)) if why.contains("has ended"));
        assert!(is_death, "{loss:?}");
    });
}

/// Each step of a rendezvous has its own way of being aborted inside UCX.
#[rstest]
fn a_transfer_ends_whenever_its_peer_dies(#[values(true, false)] sender_dies: bool) {
    alone(&[], || {
        let (from, mut into) = (vec![1_u8; 32 << 20], vec![0_u8; 32 << 20]);
        // SAFETY: both buffers outlive every network.
        let (from, into) = unsafe {
            let from = Region::new(from.as_ptr(), from.len());
            (from, Region::new(into.as_mut_ptr(), into.len()))
        };
        for polls in 0..6 {
            let [mut sender, mut receiver] = Side::pair();
            sender.greet(&mut receiver);
            let ticket = receiver.network.receive_bulk(PEER, TransferId(0), into);
            sender
                .network
                .send_bulk(PEER, TransferId(0), from, ticket.unwrap());
            for poll in 0..polls {
                [&mut receiver, &mut sender][poll % 2].poll();
            }
            let (victim, mut survivor) = match sender_dies {
                true => (sender, receiver),
                false => (receiver, sender),
            };
            drop(victim);
            wait(|| survivor.poll().loss.is_some());
            assert_eq!(survivor.heard.transfers, [Moved::Failed]);
        }
    });
}

#[test]
fn a_peer_that_closes_is_not_taken_for_dead() {
    alone(&[], || {
        let [mut left, mut right] = Side::pair();
        left.greet(&mut right);
        assert_eq!(left.send(8), Handoff::Inline);
        assert!(left.network.close(Instant::now() + Duration::from_secs(60)));
        wait(|| right.poll().loss.is_some());
        assert_eq!(right.heard.records, 2);
        assert_eq!(right.heard.loss, Some(Loss::Closed));
    });
}

#[test]
fn a_host_that_never_answers_is_given_up() {
    let rig = concat!(env!("CARGO_MANIFEST_DIR"), "/rigs/two-hosts");
    alone_under(rig, &["UCX_NET_DEVICES=eth0"], || {
        // The address that both published now belongs to nobody, and packets to it vanish.
        let script = "ip address flush dev eth0 && ip address add 192.0.2.3/24 dev eth0 && \
                      ip neighbour add 192.0.2.1 lladdr 02:00:00:00:00:01 dev eth0";
        let [mut left, _right] = Side::pair_after(|| assert!(succeeds("sh", &["-c", script])));
        assert_eq!(left.send(8), Handoff::Pending);
        wait(|| {
            thread::sleep(Duration::from_millis(10));
            left.poll().loss.is_some()
        });
        let names_remedy = |why: &str| why.contains("UCX_NET_DEVICES");
        let loss = left.heard.loss;
        let is_explained = matches!(&loss, Some(Loss::Failed(why)) if names_remedy(why));
        assert!(is_explained, "{loss:?}");
    });
}

fn alone(variables: &[&str], case: impl FnOnce()) {
    alone_under("env", variables, case);
}

/// Runs the calling test again, as the only one in a new process, where UCX must print nothing.
fn alone_under(rig: &str, variables: &[&str], case: impl FnOnce()) {
    const INSIDE: &str = "TAGMQ_TEST_ALONE";
    if env::var_os(INSIDE).is_some() {
        return case();
    }
    if !libraries::is_installed("ucx") || !succeeds(rig, &["true"]) {
        return libraries::skip(&format!("libucp, and the right to run {rig}"));
    }
    let mut command = Command::new(rig);
    command.arg(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    command.env_clear().env(INSIDE, "1");
    command.envs(env::vars_os().filter(|(name, _)| name == "PATH" || name == "LD_LIBRARY_PATH"));
    command.env("UCX_NET_DEVICES", "lo");
    command.envs(variables.iter().filter_map(|pair| pair.split_once('=')));
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{text}");
    assert!(text.contains("1 passed") && !text.contains("UCX"), "{text}");
}

fn succeeds(program: &str, arguments: &[&str]) -> bool {
    let output = Command::new(program).args(arguments).output();
    output.is_ok_and(|output| output.status.success())
}

fn open(worker: WorkerId) -> Result<Box<dyn Network>, Fault> {
    let mut settings = Settings::default();
    settings.set("connect_timeout", "1").unwrap();
    let opening = Opening {
        settings: &settings,
        worker,
        job_key: [1; 16],
        ranks: 2,
        local_rank: 0,
        local_ranks: 1,
        is_oversubscribed: false,
    };
    network::open(Kind::Ucx, &opening).map(|mut networks| networks.remove(0))
}

fn wait(mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !is_done() {
        assert!(Instant::now() < deadline, "timed out");
    }
}

struct Side {
    network: Box<dyn Network>,
    heard: Heard,
    sent: usize,
}

impl Side {
    fn pair() -> [Self; 2] {
        Self::pair_after(|| {})
    }

    /// Runs `change` between opening and connecting.
    fn pair_after(change: impl FnOnce()) -> [Self; 2] {
        let workers = [WorkerId(1), WorkerId(2)];
        let mut networks = workers.map(|worker| open(worker).unwrap());
        change();
        for (this, other) in [(0, 1), (1, 0)] {
            let contact = Contact {
                peer: PEER,
                worker: workers[other],
                address: &networks[other].address(),
            };
            networks[this].connect(&[contact]).unwrap();
        }
        networks.map(|network| Self {
            network,
            heard: Heard::default(),
            sent: 0,
        })
    }

    /// Sends one record, and waits until both sides have finished connecting.
    fn greet(&mut self, other: &mut Self) {
        self.send(0);
        wait(|| {
            let is_busy = self.network.poll(&mut self.heard) | other.network.poll(&mut other.heard);
            other.heard.records == 1 && !is_busy
        });
    }

    fn send(&mut self, len: usize) -> Handoff {
        self.network.reserve(PEER, len).expect("room").fill(7);
        let handoff = self.network.commit(PEER, Header::default(), len);
        self.sent += 1;
        self.heard.held += usize::from(handoff == Handoff::Pending);
        handoff
    }

    /// Whether the record is gone, or settles in one poll.
    fn send_safely(&mut self, len: usize) -> bool {
        self.send(len) == Handoff::Inline || self.poll().held == 0
    }

    fn poll(&mut self) -> &Heard {
        self.network.poll(&mut self.heard);
        &self.heard
    }
}

#[derive(Default)]
struct Heard {
    records: usize,
    held: usize,
    transfers: Vec<Moved>,
    loss: Option<Loss>,
}

impl Listener for Heard {
    fn record(&mut self, _: PeerId, _: Header, _: &[u8]) -> Flow {
        self.records += 1;
        Flow::Continue
    }
    fn lost(&mut self, _: PeerId, loss: Loss) {
        assert_eq!(self.loss.replace(loss), None);
    }
    fn settled(&mut self, _: PeerId, count: usize) {
        self.held -= count;
    }
    fn bulk_sent(&mut self, _: TransferId, moved: Moved) {
        self.transfers.push(moved);
    }
    fn bulk_received(&mut self, _: TransferId, moved: Moved) {
        self.transfers.push(moved);
    }
}

/// Indexed by signal.
fn signal_handlers() -> Vec<usize> {
    let handler = |signal| {
        let mut action = MaybeUninit::<libc::sigaction>::zeroed();
        // SAFETY: all zeroes are a valid `sigaction`, and the call only fills it in.
        unsafe {
            libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
            action.assume_init().sa_sigaction
        }
    };
    (0..=libc::SIGRTMAX()).map(handler).collect()
}

fn signal_stack() -> usize {
    let mut stack = MaybeUninit::<libc::stack_t>::zeroed();
    // SAFETY: all zeroes are a valid `stack_t`, and the call only fills it in.
    unsafe {
        libc::sigaltstack(ptr::null(), stack.as_mut_ptr());
        stack.assume_init().ss_sp.addr()
    }
}

/// The first instructions of the functions that UCX and Open MPI both overwrite to hook them.
fn mapping_code() -> [[u8; 16]; 4] {
    // SAFETY: libc defines each of these, and its code is readable.
    [c"mmap", c"munmap", c"madvise", c"brk"]
        .map(|name| unsafe { *libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()).cast() })
}
