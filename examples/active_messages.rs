//! One process asks another for squares, by active messages, and checks the replies.
//!
//!     cargo run --no-default-features --example active_messages [NAME=VALUE]...

mod pair;

use std::sync::mpsc;
use std::time::Duration;

use tagmq::{Endpoint, Peer};

const QUESTIONS: u64 = 1000;

/// Handlers.
const SQUARE: u32 = 1;
const ANSWER: u32 = 2;

/// A tag.
const FINISHED: u64 = 0;

fn main() -> pair::Outcome {
    pair::run(client, server)
}

fn client(endpoint: &Endpoint, server: Peer) -> pair::Outcome {
    let answered = endpoint.domain().counter();
    let (keep, answers) = mpsc::channel();
    let count = answered.clone();
    endpoint.set_handler(ANSWER, move |message| {
        keep.send(number(&message.data)).expect("the client waits");
        count.add(1);
    });

    // This leaves by itself, once the last answer is in.
    let last = endpoint.after(&answered, QUESTIONS);
    let finished = last.send(server, FINISHED, Vec::new());
    for question in 0..QUESTIONS {
        _ = endpoint.send_active(server, SQUARE, question.to_le_bytes().into());
    }

    let is_finished = finished.wait_timeout(Duration::from_secs(60));
    assert!(is_finished, "only {} answers came", answered.value());
    finished.wait()?;
    let squares = (0..QUESTIONS).map(|question| question * question);
    assert!(answers.try_iter().eq(squares), "an answer was wrong");
    println!("{QUESTIONS} active messages were answered, correctly and in order");
    Ok(())
}

fn server(endpoint: &Endpoint, client: Peer) -> pair::Outcome {
    endpoint.set_handler(SQUARE, |message| {
        let square = number(&message.data).pow(2);
        _ = message.reply(ANSWER, square.to_le_bytes().into());
    });
    // Handlers run during any wait.
    let finished = endpoint.receive(Some(client), FINISHED, u64::MAX, Vec::new());
    finished.wait()?;
    Ok(())
}

fn number(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(bytes.try_into().expect("a number is eight bytes"))
}
