//! Runs a program as two connected processes. Its arguments are settings, as `NAME=VALUE`.

use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::{env, error};

use tagmq::{Closing, Domain, Endpoint, Peer, Settings};

pub type Outcome = Result<(), Box<dyn error::Error>>;
type Part = fn(&Endpoint, Peer) -> Outcome;

const IS_SECOND: &str = "TAGMQ_EXAMPLE_IS_SECOND";

/// Plays `first` here, and `second` in a new process. Fails if either does.
pub fn run(first: Part, second: Part) -> Outcome {
    if env::var_os(IS_SECOND).is_some() {
        return play(second, io::stdin(), io::stdout());
    }
    let mut child = Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(IS_SECOND, "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let pipes = child.stdout.take().zip(child.stdin.take());
    let (from_child, to_child) = pipes.ok_or("the second process has no pipes")?;
    let outcome = play(first, from_child, to_child);
    if outcome.is_err() {
        child.kill()?;
    }
    let status = child.wait()?;
    outcome?;
    match status.success() {
        true => Ok(()),
        false => Err(format!("the second process failed ({status})").into()),
    }
}

fn play(part: Part, mut from_other: impl Read, mut to_other: impl Write) -> Outcome {
    let mut settings = Settings::default();
    // Both processes are on this host, so no network need be opened.
    settings.set("transports", "shm")?;
    for argument in env::args().skip(1) {
        let (name, value) = argument.split_once('=').ok_or("expected NAME=VALUE")?;
        settings.set(name, value)?;
    }
    let domain = Domain::open(&settings)?;
    let endpoint = domain.endpoint()?;

    // An address is plain bytes, so a pipe will do.
    let ours = endpoint.address();
    to_other.write_all(&ours.len().to_ne_bytes())?;
    to_other.write_all(&ours)?;
    to_other.flush()?;
    let mut len = [0; size_of::<usize>()];
    from_other.read_exact(&mut len)?;
    let mut theirs = vec![0; usize::from_ne_bytes(len)];
    from_other.read_exact(&mut theirs)?;

    part(&endpoint, endpoint.connect(&theirs)?)?;
    match domain.close() {
        Closing::Graceful => Ok(()),
        _ => Err("the close was forced".into()),
    }
}
