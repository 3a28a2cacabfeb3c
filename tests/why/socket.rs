//! The socket through which a rank is asked.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, LazyLock, OnceLock, Weak};

use tagmq::internals::EventThread;
use tagmq::internals::socket::{Address, Listener, Request, ask_survey as ask};
use tagmq::internals::why::{RankState, Seen, Survey};

static EVENTS: LazyLock<EventThread> = LazyLock::new(|| EventThread::start().unwrap());

fn address(rank: u32) -> Address {
    Address {
        user: rustix::process::geteuid().as_raw(),
        job: fastrand::u32(..),
        rank,
        size: 2,
        pid: std::process::id(),
        nonce: 0,
    }
}

fn survey() -> Survey {
    Survey(vec![Seen::Steady(RankState::default()); 100_000])
}

/// A rank that answers as soon as it is woken.
fn answering(address: Address) -> Arc<Listener> {
    let slot = Arc::new(OnceLock::<Weak<Listener>>::new());
    let theirs = Arc::clone(&slot);
    let wake = move || {
        let listener = theirs.get().and_then(Weak::upgrade).unwrap();
        if listener.take_request() == Some(Request::Survey) {
            listener.give_survey(&survey());
        }
    };
    let listener = Arc::new(Listener::start(&EVENTS, address, wake).unwrap());
    slot.set(Arc::downgrade(&listener)).unwrap();
    listener
}

#[test]
fn a_rank_is_listed_for_as_long_as_it_listens() {
    let address = address(0);
    let listener = Listener::start(&EVENTS, address, || {}).unwrap();
    assert!(Address::all().unwrap().contains(&address) && address.is_ours());
    drop(listener);
    assert!(!Address::all().unwrap().contains(&address));
}

#[test]
fn a_rank_that_does_not_take_the_request_is_passed_over() {
    let ranks = [address(0), address(1)];
    let _listeners = (
        Listener::start(&EVENTS, ranks[0], || {}),
        answering(ranks[1]),
    );
    assert!(ask(&ranks).unwrap() == survey());
}

#[test]
fn rubbish_and_callers_that_leave_harm_nothing() {
    let address = address(0);
    let _listener = answering(address);
    let name = SocketAddr::from_abstract_name(address.name()).unwrap();
    for len in [0, 1, 100, 10 << 20] {
        let mut stream = UnixStream::connect_addr(&name).unwrap();
        stream.set_nonblocking(true).unwrap();
        let _ = stream.write_all(&vec![0xFF; len]);
    }
    assert!(ask(&[address]).unwrap() == survey());
}

#[test]
fn another_user_is_told_nothing_and_cannot_pose_as_a_rank() {
    if !rustix::process::geteuid().is_root() {
        assert!(std::env::var_os("CI").is_none(), "this test needs root");
        let _ = writeln!(
            std::io::stderr(),
            "skipped: it needs root, to act as two users"
        );
        return;
    }
    let address = address(0);
    let _listener = answering(address);
    let name = SocketAddr::from_abstract_name(address.name()).unwrap();
    let forged = Address { rank: 1, ..address };
    let stranger = std::thread::spawn(move || {
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
        let mut stream = UnixStream::connect_addr(&name).unwrap();
        let _ = stream.write(&[0]);
        let name = SocketAddr::from_abstract_name(forged.name()).unwrap();
        (
            stream.read(&mut [0]).unwrap_or(0),
            UnixListener::bind_addr(&name).unwrap(),
        )
    });
    let (told, _forgery) = stranger.join().unwrap();
    assert_eq!(told, 0);
    assert!(Address::all().unwrap().contains(&forged) && !forged.is_ours());
    assert!(ask(&[address]).unwrap() == survey());
}
