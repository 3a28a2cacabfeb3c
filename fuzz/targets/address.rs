//! Addresses as given, and sealed so that they get past the version and the checksum.
#![no_main]

use tagmq::internals::worker::WorkerAddress;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for bytes in [bytes, &WorkerAddress::seal(bytes)] {
        if let Ok(address) = WorkerAddress::decode(bytes) {
            assert_eq!(address.encode(), bytes);
            address.offers();
        }
    }
});
