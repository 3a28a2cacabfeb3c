//! Addresses as given, and sealed so that they get past the version and the checksum.
#![no_main]

use tagmq::internals::endpoint::Card;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for bytes in [bytes, &Card::seal(bytes)] {
        if let Ok(card) = Card::decode(bytes) {
            assert_eq!(card.encode(), bytes);
            card.offers();
        }
    }
});
