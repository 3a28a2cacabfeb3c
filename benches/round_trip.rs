//! The library's round trip over shared memory, to a domain on another thread. A Unix socket
//! between the same two threads gives the scale.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;

use criterion::{Bencher, BenchmarkId, Criterion, criterion_group, criterion_main};
use tagmq::{Domain, Settings};

fn round_trip(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("round_trip");
    for size in [8, 4 << 10, 1 << 20] {
        group.bench_with_input(BenchmarkId::new("tagmq", size), &size, over_tagmq);
        group.bench_with_input(BenchmarkId::new("socket", size), &size, over_socket);
    }
    group.finish();
}

fn over_tagmq(bencher: &mut Bencher<'_>, &size: &usize) {
    let mut settings = Settings::default();
    settings.set("transports", "shm").unwrap();
    let [near, far] = [(); 2].map(|()| Domain::open(&settings).unwrap().endpoint().unwrap());
    let to_far = near.connect(&far.address()).unwrap();
    let to_near = far.connect(&near.address()).unwrap();
    let echo = thread::spawn(move || {
        let mut buffer = vec![0; size];
        while let Ok((_, message)) = far.receive(Some(to_near), 0, 0, buffer).wait() {
            (_, buffer) = far.send(to_near, 0, message).wait().unwrap();
        }
    });
    let mut buffer = vec![1; size];
    bencher.iter(|| {
        let sent = near.send(to_far, 0, std::mem::take(&mut buffer));
        let (_, room) = sent.wait().unwrap();
        (_, buffer) = near.receive(Some(to_far), 0, 0, room).wait().unwrap();
    });
    near.domain().close();
    echo.join().unwrap();
}

fn over_socket(bencher: &mut Bencher<'_>, &size: &usize) {
    let (mut near, mut far) = UnixStream::pair().unwrap();
    let echo = thread::spawn(move || {
        let mut buffer = vec![0; size];
        while far.read_exact(&mut buffer).is_ok() {
            far.write_all(&buffer).unwrap();
        }
    });
    let mut buffer = vec![1; size];
    bencher.iter(|| {
        near.write_all(&buffer).unwrap();
        near.read_exact(&mut buffer).unwrap();
    });
    drop(near);
    echo.join().unwrap();
}

criterion_group!(benches, round_trip);
criterion_main!(benches);
