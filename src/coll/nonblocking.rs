//! The algorithms as futures, for the nonblocking and persistent forms.

#[allow(clippy::duplicate_mod, reason = "the macros below make it other code")]
#[path = "algorithms/mod.rs"]
mod algorithms;

use std::pin::Pin;
use std::task::{Context, Poll};

use bisync2::asynchronous::bisync as in_each_form;

pub use self::algorithms::run;
use super::call::Call;

/// What a wait for a value gives.
macro_rules! awaited {
    ($value:ty) => { impl Future<Output = $value> };
}
use awaited;

/// `poll_fn` without a context, and sure to be inlined.
#[inline(always)]
fn until<T>(_: &Call<'_>, attempt: impl Fn() -> Poll<T>) -> impl Future<Output = T> {
    struct Until<F>(F);
    impl<T, F: Fn() -> Poll<T>> Future for Until<F> {
        type Output = T;

        #[inline(always)]
        fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<T> {
            self.0()
        }
    }
    Until(attempt)
}
