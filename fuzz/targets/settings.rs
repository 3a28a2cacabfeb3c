//! Any text, as the value of each setting and as a name.
#![no_main]

use tagmq::Settings;
use tagmq::internals::settings::TABLE;

fn after(name: &str, value: &str) -> Option<String> {
    let mut settings = Settings::default();
    match settings.set(name, value) {
        Ok(()) => Some(format!("{settings:?}")),
        Err(error) => {
            assert!(error.to_string().contains("setting"));
            None
        }
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let respelt = format!(" {}, ", text.to_ascii_uppercase());
    for name in TABLE.iter().map(|row| row.name).chain([text]) {
        assert_eq!(after(name, text), after(name, &respelt));
    }
});
