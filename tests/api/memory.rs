//! Put and get.

use std::sync::mpsc;

use rstest::rstest;
use tagmq::{Error, MemoryKey};

use crate::active::next;
use crate::pair::{Changes, LONG, Pair, end, endpoint, pattern};

#[rstest]
#[case::single_copy(&[("single_copy", "on")], false)]
#[case::two_copies(&[("single_copy", "off")], false)]
#[case::no_credit(&[("unexpected_limit", "0")], false)]
#[case::within_a_domain(&[], true)]
fn accesses_take_effect_in_order(#[case] changes: Changes<'_>, #[case] is_local: bool) {
    let a = endpoint(changes);
    let b = if is_local {
        a.clone()
    } else {
        endpoint(changes)
    };
    let (pair, mut random) = (Pair::of(a, b), fastrand::Rng::with_seed(2));
    let mut model = pattern(LONG);
    let memory = pair.b.register(model.clone()).unwrap();
    let key = MemoryKey::from_bytes(memory.key().to_bytes());
    let mut requests = Vec::new();
    for _ in 0..60 {
        let len = random.usize(..=LONG) >> (random.u32(..8) * 3);
        let offset = random.usize(..=LONG - len);
        let span = &mut model[offset..][..len];
        let request = if random.bool() {
            span.copy_from_slice(&pattern(len));
            pair.a.put(pair.to_b, key, offset, span.to_vec())
        } else {
            pair.a.get(pair.to_b, key, offset, vec![0; len])
        };
        requests.push((request, span.to_vec()));
    }
    for (request, expected) in requests {
        let (status, buffer) = pair.end(request).unwrap();
        assert_eq!((status.peer, status.len), (pair.to_b, expected.len()));
        assert!(buffer == expected);
    }
    assert!(memory.into_bytes() == model);
}

#[rstest]
#[case(99, 2)]
#[case(101, 0)]
#[case(0, LONG)]
#[case(usize::MAX, 2)]
fn an_access_out_of_range_touches_nothing(#[case] offset: usize, #[case] len: usize) {
    let pair = Pair::new();
    let memory = pair.b.register(pattern(100)).unwrap();
    let put = pair.a.put(pair.to_b, memory.key(), offset, vec![7; len]);
    let get = pair.a.get(pair.to_b, memory.key(), offset, vec![7; len]);
    for request in [put, get] {
        let failure = pair.end(request).unwrap_err();
        assert!(failure.error == Error::OutOfRange && failure.buffer == vec![7; len]);
    }
    let mut own = vec![7; len];
    assert_eq!(memory.write(offset, &own), Err(Error::OutOfRange));
    assert_eq!(memory.read(offset, &mut own), Err(Error::OutOfRange));
    assert!(own == vec![7; len] && memory.into_bytes() == pattern(100));
}

#[test]
fn a_key_is_good_only_for_its_own_memory_while_that_lasts() {
    let pair = Pair::new();
    let dropped = pair.b.register(vec![0]).unwrap().key();
    let successor = pair.b.register(vec![1]).unwrap();
    let sibling = pair.b.domain().endpoint().unwrap();
    let (siblings, ours) = (sibling.register(vec![2]), pair.a.register(vec![3]));
    let (siblings, ours) = (siblings.unwrap(), ours.unwrap());
    for key in [dropped, siblings.key(), ours.key()] {
        let put = pair.a.put(pair.to_b, key, 0, vec![9]);
        assert_eq!(pair.error(put), Error::StaleKey);
        let failure = pair.end(pair.a.get(pair.to_b, key, 0, vec![9]));
        let failure = failure.unwrap_err();
        assert_eq!((failure.error, failure.buffer), (Error::StaleKey, vec![9]));
    }

    let to_sibling = pair.a.connect(&sibling.address()).unwrap();
    let put = pair.a.put(to_sibling, siblings.key(), 0, vec![9]);
    drop(sibling);
    assert_eq!(pair.error(put), Error::PeerClosed);
    let contents = [successor, siblings, ours].map(tagmq::Memory::into_bytes);
    assert_eq!(contents, [[1], [2], [3]]);
}

#[test]
fn a_handler_sees_the_put_that_went_before_it() {
    let pair = Pair::new();
    let memory = pair.b.register(vec![0; LONG]).unwrap();
    let (key, (keep, kept)) = (memory.key(), mpsc::channel());
    pair.b.set_handler(1, move |_| {
        let mut seen = vec![0; LONG];
        memory.read(0, &mut seen).unwrap();
        keep.send(seen).unwrap();
    });
    _ = pair.a.put(pair.to_b, key, 0, pattern(LONG));
    _ = pair.a.send_active(pair.to_b, 1, Vec::new());
    assert!(next(&pair, &kept) == pattern(LONG));
}

#[test]
fn the_owner_and_a_peer_never_see_half_of_an_access() {
    const LEN: usize = 300_000;
    let pair = Pair::of(endpoint(&[]), endpoint(&[("progress_thread", "1")]));
    let memory = pair.b.register(vec![0; LEN]).unwrap();
    let is_uniform = |bytes: &[u8]| bytes[1..] == bytes[..LEN - 1];
    for round in 1..20 {
        let put = pair.a.put(pair.to_b, memory.key(), 0, vec![round; LEN]);
        let get = pair.a.get(pair.to_b, memory.key(), 0, vec![0; LEN]);
        let mut own = vec![0; LEN];
        pair.until(|| {
            memory.read(0, &mut own).unwrap();
            assert!(is_uniform(&own));
            memory.write(0, &vec![!round; LEN]).unwrap();
            get.test()
        });
        assert!(is_uniform(&end(get).unwrap()) && end(put).is_ok());
    }
}
