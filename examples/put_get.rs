//! One process fills another's registered memory, reads it back, and is refused where it should be.
//!
//!     cargo run --no-default-features --example put_get [NAME=VALUE]...

mod pair;

use std::time::Duration;

use tagmq::{Endpoint, Error, MemoryKey, Peer};

const BLOCK: usize = 512 << 10;
const BLOCKS: usize = 8;
const SIZE: usize = BLOCKS * BLOCK;

/// Tags.
const KEY: u64 = 1;
const STEP: u64 = 2;

fn main() -> pair::Outcome {
    pair::run(visitor, owner)
}

fn visitor(endpoint: &Endpoint, owner: Peer) -> pair::Outcome {
    let key = endpoint.receive(Some(owner), KEY, u64::MAX, vec![0; 8]);
    let key = MemoryKey::from_bytes(key.wait()?.1[..].try_into()?);

    // The get starts by itself, once every put has landed.
    let landed = endpoint.domain().counter();
    let later = endpoint.after(&landed, BLOCKS as u64);
    let everything = later.get(owner, key, 0, vec![0; SIZE]);
    for (index, block) in contents().chunks(BLOCK).enumerate() {
        let counted = endpoint.counting(&landed);
        _ = counted.put(owner, key, index * BLOCK, block.to_vec());
    }
    let is_over = everything.wait_timeout(Duration::from_secs(60));
    assert!(is_over, "only {} puts landed", landed.value());
    assert!(everything.wait()?.1 == contents(), "the get differs");

    let too_far = endpoint.put(owner, key, SIZE - 1, vec![0xFF; 2]).wait();
    assert_eq!(too_far.map_err(Error::from), Err(Error::OutOfRange));

    _ = endpoint.send(owner, STEP, Vec::new());
    await_step(endpoint, owner)?;
    let too_late = endpoint.get(owner, key, 0, vec![0; 1]).wait();
    assert_eq!(too_late.map_err(Error::from), Err(Error::StaleKey));
    endpoint.send(owner, STEP, Vec::new()).wait()?;
    println!("{SIZE} bytes were put and got back, and two bad accesses were refused");
    Ok(())
}

fn owner(endpoint: &Endpoint, visitor: Peer) -> pair::Outcome {
    let memory = endpoint.register(vec![0; SIZE])?;
    _ = endpoint.send(visitor, KEY, memory.key().to_bytes().into());
    // Puts and gets are served during any wait.
    await_step(endpoint, visitor)?;
    assert!(memory.into_bytes() == contents(), "the memory differs");
    _ = endpoint.send(visitor, STEP, Vec::new());
    await_step(endpoint, visitor)
}

fn await_step(endpoint: &Endpoint, other: Peer) -> pair::Outcome {
    let step = endpoint.receive(Some(other), STEP, u64::MAX, Vec::new());
    step.wait()?;
    Ok(())
}

fn contents() -> Vec<u8> {
    (0..SIZE).map(|index| (index % 251) as u8).collect()
}
