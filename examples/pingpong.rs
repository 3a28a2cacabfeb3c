//! Bounces tagged messages between two processes, checks each, and prints how long they took.
//!
//!     cargo run --release --no-default-features --example pingpong [NAME=VALUE]...

mod pair;

use std::time::{Duration, Instant};

use tagmq::{Endpoint, Peer};

/// Each size, and its number of round trips.
const PLAN: [(usize, u64); 5] = [
    (8, 20_000),
    (1 << 10, 5_000),
    (64 << 10, 500),
    (1 << 20, 50),
    (16 << 20, 5),
];

fn main() -> pair::Outcome {
    pair::run(ping, pong)
}

fn ping(endpoint: &Endpoint, peer: Peer) -> pair::Outcome {
    println!("{:>10} {:>16}", "bytes", "round trip (us)");
    for (size, rounds) in PLAN {
        let mut out: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
        let (mut back, mut spent) = (vec![0; size], Duration::ZERO);
        for round in 0..rounds {
            out[..8].copy_from_slice(&round.to_le_bytes());
            let start = Instant::now();
            // A request takes its buffer, and `wait` gives it back.
            let echo = endpoint.receive(Some(peer), round, u64::MAX, back);
            (_, out) = endpoint.send(peer, round, out).wait()?;
            let status;
            (status, back) = echo.wait()?;
            spent += start.elapsed();
            assert_eq!((status.tag, status.len), (round, size));
            assert!(
                back == out,
                "round {round} of {size} bytes came back changed"
            );
        }
        let micros = spent.as_secs_f64() * 1e6 / rounds as f64;
        println!("{size:>10} {micros:>16.2}");
    }
    Ok(())
}

fn pong(endpoint: &Endpoint, peer: Peer) -> pair::Outcome {
    for (size, rounds) in PLAN {
        let mut buffer = vec![0; size];
        for _ in 0..rounds {
            // A mask of 0 accepts any tag.
            let (status, message) = endpoint.receive(Some(peer), 0, 0, buffer).wait()?;
            (_, buffer) = endpoint.send(peer, status.tag, message).wait()?;
        }
    }
    Ok(())
}
