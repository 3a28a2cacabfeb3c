//! Two processes, over each transport on this host alone.
//!
//! A test starts its own program again under the transport's rig, and that starts the server.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, panic, thread};

use rstest::rstest;
use tagmq::{Closing, Endpoint, Error, MemoryKey, Peer};

use crate::active::collect;
use crate::pair::{EXACT, LONG, PATIENCE, Pair, end, endpoint, number_of, pattern, until};

#[path = "../common/libraries.rs"]
mod libraries;

const ROLE: &str = "TAGMQ_TEST_ROLE";

const LOOPBACK: [&str; 4] = [
    "FI_NET_IFACE",
    "FI_TCP_IFACE",
    "FI_UDP_IFACE",
    "UCX_NET_DEVICES",
];

/// The server echoes this tag, and closes on any other.
const ECHO: u64 = 1;
const KEY: u64 = 2;
/// The server swaps addresses, sleeps for longer than any close's patience, and then expects a long
/// message from each of two domains, all under this tag.
const NAP: u64 = 3;

/// The server has no handler for this, so a long active message waits for ever.
const NO_HANDLER: u32 = 1;

#[rstest]
fn everything_works(#[values("auto", "ofi", "ucx", "psm2", "psm")] transports: &str) {
    run(transports, |ours, server, key, mut child| {
        let replies = collect(ours, 0);
        for len in [0, 8, 70_000, LONG] {
            let data = pattern(len);
            _ = ours.send(server, ECHO, data.clone());
            _ = ours.send_vectored(server, ECHO, data.chunks(999).map(Vec::from).collect());
            for _ in 0..2 {
                assert!(end(ours.receive(None, ECHO, EXACT, vec![0; len])).unwrap() == data);
            }
            _ = ours.send_active(server, 0, data.clone());
            until(&[ours.domain()], || {
                (replies.try_recv()).is_ok_and(|reply| reply == data)
            });
            end(ours.put(server, key, 0, data.clone())).unwrap();
            assert!(end(ours.get(server, key, 0, vec![0; len])).unwrap() == data);
        }
        let too_far = ours.put(server, key, LONG, vec![0]);
        assert_eq!(end(too_far), Err(Error::OutOfRange));

        let never = ours.receive(Some(server), 0, 0, Vec::new());
        _ = ours.send(server, 0, Vec::new());
        assert_eq!(end(never), Err(Error::PeerClosed));
        assert_eq!(ours.domain().close(), Closing::Graceful);
        assert!(child.wait().unwrap().success());
    });
}

#[rstest]
fn a_killed_peer_fails_what_names_it(#[values("shm", "ofi", "ucx")] transports: &str) {
    run(transports, |ours, server, key, mut child| {
        let from_anyone = ours.receive(None, 0, 0, vec![0]);
        let received = ours.receive(Some(server), 0, 0, Vec::new());
        child.kill().and_then(|()| child.wait()).unwrap();
        for request in [
            ours.send(server, 9, pattern(LONG)),
            ours.put(server, key, 0, vec![0]),
            ours.get(server, key, 0, vec![0]),
            received,
        ] {
            let error = end(request).unwrap_err();
            assert!(matches!(error, Error::PeerFailed { .. }), "{error}");
        }
        let error = ours.probe(Some(server), 0, 0).unwrap_err();
        assert!(matches!(error, Error::PeerFailed { .. }), "{error}");
        assert_eq!(end(ours.send(server, 0, Vec::new())), Err(error));

        _ = ours.send(ours.connect(&ours.address()).unwrap(), 0, vec![1]);
        assert_eq!(end(from_anyone), Ok(vec![1]));
        assert_eq!(ours.domain().close(), Closing::Graceful);
    });
}

#[test]
fn a_close_and_a_drop_wait_for_a_busy_peer() {
    run("shm", |ours, server, _, mut child| {
        let dropped = endpoint(&[]);
        end(ours.send(server, NAP, dropped.address())).unwrap();
        let to_server = dropped.connect(&end(ours.receive_vec(Some(server), NAP, EXACT)).unwrap());
        _ = dropped.send(to_server.unwrap(), NAP, pattern(LONG));
        _ = ours.send(server, NAP, pattern(LONG));
        thread::scope(|scope| {
            scope.spawn(move || drop(dropped));
            assert_eq!(ours.domain().close(), Closing::Graceful);
        });
        assert!(child.wait().unwrap().success());
    });
}

#[rstest]
fn a_probe_notices_a_killed_peer(#[values("ofi", "ucx")] transports: &str) {
    run(transports, |ours, server, _, mut child| {
        child.kill().and_then(|()| child.wait()).unwrap();
        until(&[], || ours.probe(Some(server), 0, 0) != Ok(None));
        let error = ours.probe(Some(server), 0, 0).unwrap_err();
        assert!(matches!(error, Error::PeerFailed { .. }), "{error}");
    });
}

#[rstest]
fn a_peer_that_never_spoke_closes_cleanly(#[values("ofi", "ucx")] transports: &str) {
    run(transports, |ours, server, _, mut child| {
        let silent = endpoint(&[("transports", transports)]);
        let peer = ours.connect(&silent.address()).unwrap();
        silent.connect(&ours.address()).unwrap();
        let closer = thread::spawn(move || silent.domain().close());
        assert_eq!(
            end(ours.receive_vec(Some(peer), 0, 0)),
            Err(Error::PeerClosed)
        );
        assert_eq!(closer.join().unwrap(), Closing::Graceful);
        let deaf = endpoint(&[("transports", transports), ("helper", "0")]);
        ours.connect(&deaf.address()).unwrap();
        end(ours.send(server, 0, Vec::new())).unwrap();
        assert_eq!(ours.domain().close(), Closing::Graceful);
        assert!(child.wait().unwrap().success());
    });
}

#[rstest]
fn a_server_forgets_its_network_clients(#[values("ofi", "ucx")] transports: &str) {
    run(transports, |ours, _, _, mut child| {
        child.kill().and_then(|()| child.wait()).unwrap();
        let (mut numbers, mut first) = (HashSet::new(), None);
        for round in 0..2000_u32 {
            let client = endpoint(&[("transports", transports)]);
            let (peer, server) = (
                ours.connect(&client.address()),
                client.connect(&ours.address()),
            );
            let (peer, message) = (peer.unwrap(), round.to_le_bytes().to_vec());
            _ = client.send(server.unwrap(), 0, message.clone());
            let closer = thread::spawn(move || client.domain().close());
            assert_eq!(end(ours.receive_vec(Some(peer), 0, 0)), Ok(message));
            until(&[ours.domain()], || closer.is_finished());
            let first = *first.get_or_insert(peer);
            assert_eq!(end(ours.send(first, 0, Vec::new())), Err(Error::PeerClosed));
            if round - numbers.len() as u32 == 20 {
                return;
            }
            numbers.insert(number_of(peer));
        }
        panic!("too few numbers were used again");
    });
}

#[test]
fn a_panic_ends_a_close_that_a_live_peer_holds_up() {
    run("shm", |ours, server, _, mut child| {
        struct Closer<'a>(&'a Endpoint);
        impl Drop for Closer<'_> {
            fn drop(&mut self) {
                _ = self.0.domain().close();
            }
        }
        _ = ours.send_active(server, NO_HANDLER, pattern(LONG));
        let unwound = panic::catch_unwind(|| {
            let _closer = Closer(ours);
            panic::resume_unwind(Box::new(()))
        });
        assert!(unwound.is_err());
        assert_eq!(
            (ours.domain().close(), ours.domain().discarded()),
            (Closing::Forced, 1)
        );
        child.kill().and_then(|()| child.wait()).unwrap();
    });
}

#[test]
fn a_drop_withdraws_a_send_that_a_polling_peer_does_not_match() {
    if env::var(ROLE).as_deref() == Ok("server") {
        let (ours, _) = meet("shm", &line_to_client());
        return assert!(!ours.domain().counter().wait_timeout(1, PATIENCE));
    }
    if env::var_os(ROLE).is_some() {
        let (line, mut child) = start_server();
        let (ours, server) = meet("shm", &line);
        _ = ours.send(server, 0, pattern(LONG));
        let start = Instant::now();
        drop(ours);
        assert!(start.elapsed() >= Duration::from_secs(5));
        assert!(child.try_wait().unwrap().is_none());
        return child.kill().and_then(|()| child.wait().map(drop)).unwrap();
    }
    let output = this_test_as("client", &["timeout", "60"]).output().unwrap();
    let printed = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{printed}");
    assert!(printed.contains("withdrew 1 of its sends"), "{printed}");
}

#[test]
fn a_dropped_domain_that_has_to_force_says_so() {
    if env::var_os(ROLE).is_some() {
        // Nothing can receive this: the only thread is the one that is closing.
        let Pair { a, b, to_b, .. } = Pair::new();
        _ = a.send(to_b, 0, pattern(LONG));
        drop(a);
        return drop(b);
    }
    let output = this_test_as("client", &["timeout", "60"]).output().unwrap();
    let printed = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{printed}");
    let [line] = printed.lines().collect::<Vec<_>>()[..] else {
        panic!("expected one line: {printed}");
    };
    assert!(line.starts_with("tagmq: process") && line.contains("a domain was dropped"));
}

#[test]
fn domains_with_no_transport_in_common_are_out_of_reach() {
    run("ofi", |ours, _, _, mut child| {
        child.kill().and_then(|()| child.wait()).unwrap();
        let error = ours.connect(&endpoint(&[]).address()).unwrap_err();
        assert!(matches!(&error, Error::Unreachable { cause, .. } if cause.contains("ofi")));
    });
}

#[test]
fn stats_are_printed_at_close() {
    if env::var_os(ROLE).is_some() {
        let ours = endpoint(&[("stats", "1")]);
        _ = ours.send(ours.connect(&ours.address()).unwrap(), 0, vec![0; 5]);
        return;
    }
    let printed = this_test_as("client", &[]).output().unwrap().stderr;
    let printed = String::from_utf8(printed).unwrap();
    assert!(printed.contains("stats: self_eager_bytes 5\n"), "{printed}");
}

fn run(transports: &str, client: impl FnOnce(&Endpoint, Peer, MemoryKey, Child)) {
    match env::var(ROLE).as_deref() {
        Err(_) => supervise(transports),
        Ok("server") => {
            let line = line_to_client();
            let (ours, client) = meet(transports, &line);
            // Not every transport would tell of the client's death.
            thread::spawn(move || {
                let _ = (&line).read(&mut [0]);
                std::process::exit(1);
            });
            serve(&ours, client);
        }
        Ok(_) => {
            let (line, child) = start_server();
            let (ours, server) = meet(transports, &line);
            let key = end(ours.receive(Some(server), KEY, EXACT, vec![0; 8])).unwrap();
            let key = MemoryKey::from_bytes(key.try_into().unwrap());
            client(&ours, server, key, child);
        }
    }
}

fn start_server() -> (UnixStream, Child) {
    let (line, theirs) = UnixStream::pair().unwrap();
    let child = (this_test_as("server", &[]).stdin(OwnedFd::from(theirs))).spawn();
    (line, child.unwrap())
}

fn line_to_client() -> UnixStream {
    io::stdin().as_fd().try_clone_to_owned().unwrap().into()
}

/// Passes if both processes succeed in silence.
fn supervise(transports: &str) {
    let rig: &[&str] = match transports {
        "psm2" | "psm" => &["rigs/psm-env", transports],
        _ => &[],
    };
    if !libraries::is_installed(transports) {
        assert!(env::var_os("CI").is_none(), "{transports} is not installed");
        // Unlike `eprintln!`, this is not captured.
        let _ = writeln!(io::stderr(), "skipped: {transports} is not installed");
        return;
    }
    let limit = (2 * PATIENCE).as_secs().to_string();
    let mut command = this_test_as("client", &[&["timeout", &limit], rig].concat());
    let output = command.stdout(Stdio::piped()).output().unwrap();
    let [said, errors] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && errors.is_empty(), "{errors}");
    assert!(said.contains("1 passed"), "{said}");
}

fn this_test_as(role: &str, wrapper: &[&str]) -> Command {
    let mut command = Command::new("env");
    command
        .args(wrapper)
        .arg(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .envs(LOOPBACK.map(|name| (name, "lo")))
        .env(ROLE, role)
        .stdout(Stdio::null());
    command
}

fn meet(transports: &str, mut line: &UnixStream) -> (Endpoint, Peer) {
    let ours = endpoint(&[("transports", transports)]);
    let address = ours.address();
    line.write_all(&[&address.len().to_ne_bytes(), &address[..]].concat())
        .unwrap();
    let mut len = [0; size_of::<usize>()];
    line.read_exact(&mut len).unwrap();
    let mut theirs = vec![0; usize::from_ne_bytes(len)];
    line.read_exact(&mut theirs).unwrap();
    let peer = ours.connect(&theirs).unwrap();
    (ours, peer)
}

fn serve(ours: &Endpoint, client: Peer) {
    let memory = ours.register(vec![0; LONG]).unwrap();
    ours.set_handler(0, |message| _ = message.reply(0, message.data.clone()));
    _ = ours.send(client, KEY, memory.key().to_bytes().into());
    loop {
        let (status, mut buffer) = ours.receive(None, 0, 0, vec![0; LONG]).wait().unwrap();
        if status.tag == NAP {
            let other = ours.connect(&buffer[..status.len]).unwrap();
            end(ours.send(client, NAP, ours.address())).unwrap();
            assert!(
                !ours
                    .domain()
                    .counter()
                    .wait_timeout(1, Duration::from_millis(500))
            );
            thread::sleep(Duration::from_millis(5500));
            assert!(
                !ours
                    .domain()
                    .counter()
                    .wait_timeout(1, Duration::from_millis(300))
            );
            for peer in [client, other] {
                assert!(end(ours.receive_vec(Some(peer), NAP, EXACT)) == Ok(pattern(LONG)));
            }
            return assert_eq!(ours.domain().close(), Closing::Graceful);
        }
        if status.tag != ECHO {
            return assert_eq!(ours.domain().close(), Closing::Graceful);
        }
        buffer.truncate(status.len);
        _ = ours.send(client, ECHO, buffer);
    }
}
