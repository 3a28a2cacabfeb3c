//! The libraries take some options only from the environment.

use std::env;

/// Variables set where the user has not set them, and removed again when this is dropped.
#[must_use]
#[derive(Default)]
pub struct Defaults(Vec<&'static str>);

impl Defaults {
    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        if env::var_os(name).is_none_or(|value| value.is_empty()) {
            // SAFETY: Rust's own readers are locked out. C code reading the environment in another
            // thread is not, but the libraries change it too when they open, so none may.
            unsafe { env::set_var(name, value.to_string()) };
            self.0.push(name);
        }
        self
    }
}

impl Drop for Defaults {
    fn drop(&mut self) {
        for name in &self.0 {
            // SAFETY: as for setting it.
            unsafe { env::remove_var(name) };
        }
    }
}
