//! The call of a thread that waits.

use crate::diagnose::stack::{Call, Tracer};

#[derive(Clone, Debug, Default)]
pub struct Stack(Call);

impl Stack {
    /// Of the calling thread.
    pub fn capture() -> Self {
        Self(Tracer::capture())
    }

    pub fn call(&self) -> Call {
        self.0.clone()
    }
}
