//! Two connected domains, driven from one thread.

use std::time::{Duration, Instant};

use tagmq::{Domain, Endpoint, Error, Failure, Peer, Request, Settings, Status};

/// Only a test that is failing waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Too long to leave before its receive has matched.
pub const LONG: usize = 1 << 20;

pub const EXACT: u64 = u64::MAX;

pub type Changes<'a> = &'a [(&'a str, &'a str)];

pub struct Pair {
    pub a: Endpoint,
    pub b: Endpoint,
    pub to_a: Peer,
    pub to_b: Peer,
}

impl Pair {
    pub fn new() -> Self {
        Self::with(&[])
    }

    pub fn with(changes: Changes<'_>) -> Self {
        Self::of(endpoint(changes), endpoint(changes))
    }

    pub fn of(a: Endpoint, b: Endpoint) -> Self {
        let to_a = b.connect(&a.address()).unwrap();
        let to_b = a.connect(&b.address()).unwrap();
        Self { a, b, to_a, to_b }
    }

    pub fn until(&self, is_so: impl FnMut() -> bool) {
        until(&[self.a.domain(), self.b.domain()], is_so);
    }

    /// Until neither has anything to do.
    pub fn settle(&self) {
        let (a, b) = (self.a.domain(), self.b.domain());
        until(&[], || !(a.progress() | b.progress() | a.progress()));
    }

    pub fn end<B>(&self, request: Request<B>) -> Result<(Status, B), Failure<B>> {
        self.until(|| request.test());
        request.wait()
    }

    pub fn bytes(&self, request: Request) -> Vec<u8> {
        self.end(request).unwrap().1
    }

    pub fn error(&self, request: Request) -> Error {
        self.end(request).unwrap_err().error
    }
}

pub fn settings(changes: Changes<'_>) -> Settings {
    let mut settings = Settings::default();
    for (name, value) in [("transports", "shm")].iter().chain(changes) {
        settings.set(name, value).unwrap();
    }
    settings
}

pub fn endpoint(changes: Changes<'_>) -> Endpoint {
    let domain = Domain::open(&settings(changes)).unwrap();
    domain.endpoint().unwrap()
}

#[track_caller]
pub fn until(domains: &[&Domain], mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        if domains.iter().filter(|domain| domain.progress()).count() == 0 {
            std::thread::yield_now();
        }
    }
}

/// Waits, making progress in the request's own domain alone.
#[track_caller]
pub fn end(request: Request) -> Result<Vec<u8>, Error> {
    assert!(request.wait_timeout(PATIENCE), "it never ended");
    Ok(request.wait()?.1)
}

pub fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// A peer's `Debug` text is the only outward sign of the number that it was given.
pub fn number_of(peer: Peer) -> u32 {
    let text = format!("{peer:?}");
    let (_, rest) = text.split_once("PeerId(").unwrap();
    rest.split(')').next().unwrap().parse().unwrap()
}
