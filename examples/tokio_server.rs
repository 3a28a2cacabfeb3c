//! A server on one tokio thread, with a task for each of its clients. The clients are processes,
//! which bring their addresses to a Unix socket.
//!
//!     cargo run --no-default-features --example tokio_server [NAME=VALUE]...

use std::io::{Read, Write};
use std::net::Shutdown;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, error};

use tagmq::{Bytes, Closing, Domain, Endpoint, Error, Settings};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio::time::timeout;

type Outcome<T> = Result<T, Box<dyn error::Error + Send + Sync>>;

const CLIENTS: usize = 16;
const QUESTIONS: usize = 50;
const GREETING_LEN: usize = 1 << 20;

/// A tag. Questions have the others, and an answer has that of its question.
const GREETING: u64 = u64::MAX;

const SOCKET: &str = "TAGMQ_EXAMPLE_SOCKET";

fn main() -> Outcome<()> {
    let mut settings = Settings::default();
    // All the processes are on this host, so no network need be opened.
    settings.set("transports", "shm")?;
    for argument in env::args().skip(1) {
        let (name, value) = argument.split_once('=').ok_or("expected NAME=VALUE")?;
        settings.set(name, value)?;
    }
    let domain = Domain::open(&settings)?;
    let endpoint = domain.endpoint()?;
    match env::var_os(SOCKET) {
        Some(socket) => client(&endpoint, socket.as_ref())?,
        None => server(&endpoint)?,
    }
    // Closing blocks, so it is kept out of the tasks.
    match domain.close() {
        Closing::Graceful => Ok(()),
        _ => Err(format!("the close gave up {} messages", domain.discarded()).into()),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn server(endpoint: &Endpoint) -> Outcome<()> {
    let folder = tempfile::tempdir()?;
    let socket = folder.path().join("socket");
    let listener = UnixListener::bind(&socket)?;
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(SOCKET, &socket);
    let clients: Vec<_> = (0..CLIENTS).map(|_| command.spawn()).collect();

    // Every client is sent this one buffer.
    let greeting = Bytes::from(text(GREETING_LEN));
    let mut sessions = JoinSet::new();
    for _ in 0..CLIENTS {
        let (line, _) = timeout(Duration::from_secs(60), listener.accept()).await??;
        sessions.spawn(session(endpoint.clone(), line, greeting.clone()));
    }
    let answers = sessions
        .join_all()
        .await
        .into_iter()
        .sum::<Outcome<usize>>()?;

    for client in clients {
        assert!(client?.wait()?.success(), "a client failed");
    }
    assert_eq!(answers, CLIENTS * QUESTIONS);
    println!("{answers} questions from {CLIENTS} clients were answered");
    Ok(())
}

/// Answers one client until it closes, and returns the number of answers.
async fn session(endpoint: Endpoint, mut line: UnixStream, greeting: Bytes) -> Outcome<usize> {
    let mut address = Vec::new();
    line.read_to_end(&mut address).await?;
    let client = endpoint.connect(&address)?;
    line.write_all(&endpoint.address()).await?;
    drop(line);
    endpoint.send_bytes(client, GREETING, greeting).await?;

    let mut answers = 0;
    loop {
        // A timeout drops the receive, which loses no message.
        let question = endpoint.receive_vec(Some(client), 0, 0);
        match timeout(Duration::from_secs(10), question).await {
            Ok(Ok((status, mut message))) => {
                message.make_ascii_uppercase();
                endpoint.send(client, status.tag, message).await?;
                answers += 1;
            }
            Ok(Err(failure)) if failure.error == Error::PeerClosed => return Ok(answers),
            Ok(Err(failure)) => return Err(failure.into()),
            Err(_) => println!("a client is quiet"),
        }
    }
}

/// A client needs no executor.
fn client(endpoint: &Endpoint, socket: &Path) -> Outcome<()> {
    let mut line = std::os::unix::net::UnixStream::connect(socket)?;
    line.write_all(&endpoint.address())?;
    line.shutdown(Shutdown::Write)?;
    let mut address = Vec::new();
    line.read_to_end(&mut address)?;
    let server = endpoint.connect(&address)?;

    let receive = |tag| endpoint.receive_vec(Some(server), tag, u64::MAX).wait();
    assert!(receive(GREETING)?.1 == text(GREETING_LEN), "bad greeting");
    for round in 0..QUESTIONS {
        let question = text(round * round * round * 3);
        let (_, question) = endpoint.send(server, round as u64, question).wait()?;
        let (_, answer) = receive(round as u64)?;
        assert!(answer == question.to_ascii_uppercase(), "bad answer");
    }
    Ok(())
}

fn text(len: usize) -> Vec<u8> {
    let mut text = b"abcdefghijklmnopqrstuvwxyz".repeat(len / 26 + 1);
    text.truncate(len);
    text
}
