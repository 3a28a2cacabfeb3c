//! Active messages.

use std::sync::Arc;

use super::inner::{Action, Handler, Keeper};
use super::{Endpoint, Peer, Request};

/// An active message is what a handler is given. It may be kept, to reply later.
#[derive(Debug)]
#[non_exhaustive]
pub struct ActiveMessage {
    /// The endpoint that it came to.
    pub endpoint: Endpoint,
    /// Its sender.
    pub peer: Peer,
    /// What was sent.
    pub data: Vec<u8>,
}

impl ActiveMessage {
    /// Sends `data` to the sender's handler `id`.
    #[must_use = "only the request tells of a failure; write `_ =` to go on without it"]
    pub fn reply(&self, id: u32, data: Vec<u8>) -> Request {
        self.endpoint.send_active(self.peer, id, data)
    }
}

impl Endpoint {
    /// Has `handler` run for each active message under `id`, in place of any earlier handler.
    /// Messages that came before there was one have waited for it.
    ///
    /// A domain's handlers run one at a time, on whichever thread is making progress, with no lock
    /// held. So a handler may make any call, but must not wait for another handler of its domain.
    /// Its panic reaches that thread's caller, and leaves the domain usable. On a thread of the
    /// library's it is only printed, and the handler has the signal mask that
    /// [`Domain::open`](super::Domain::open) was called with.
    ///
    /// A handler that owns its own endpoint or domain keeps them open until
    /// [`Domain::close`](super::Domain::close). Use [`ActiveMessage::endpoint`] instead.
    ///
    /// ```
    /// # let mut settings = tagmq::Settings::default();
    /// # settings.set("transports", "shm")?;
    /// # let domain = tagmq::Domain::open(&settings)?;
    /// # let (client, server) = (domain.endpoint()?, domain.endpoint()?);
    /// const SHOUT: u32 = 1;
    /// const ANSWER: u32 = 2;
    /// server.set_handler(SHOUT, |message| {
    ///     _ = message.reply(ANSWER, message.data.to_ascii_uppercase());
    /// });
    ///
    /// let (answers, answered) = std::sync::mpsc::channel();
    /// client.set_handler(ANSWER, move |message| answers.send(message.data).unwrap());
    /// _ = client.send_active(client.connect(&server.address())?, SHOUT, b"hello".to_vec());
    /// while domain.progress() {}
    /// assert_eq!(answered.try_recv()?, b"HELLO");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn set_handler(&self, id: u32, mut handler: impl FnMut(ActiveMessage) + Send + 'static) {
        let handler = Handler::new(move |keeper: Keeper, peer, data| {
            if let Ok(endpoint) = keeper.downcast().map(Endpoint::plain) {
                handler(ActiveMessage {
                    endpoint,
                    peer,
                    data,
                });
            }
        });
        let ours = (self.identity.id, Arc::downgrade(&self.identity) as _);
        // The one displaced may own anything, so it is dropped after the lock.
        drop((self.shared()).act(|state| state.set_handler(ours, id, handler)));
    }

    /// Withdraws the handler for `id`, and says whether there was one. Messages then wait for the
    /// next. A call of the old handler that has begun on another thread still finishes.
    pub fn remove_handler(&self, id: u32) -> bool {
        let removed = self.shared().lock().remove_handler(self.identity.id, id);
        removed.is_some()
    }

    /// Sends `data` to the peer's handler `id`. Success means that it has left, not that the
    /// handler has run.
    ///
    /// Handlers run in the order sent, and after the puts that were started earlier have landed.
    /// What a handler itself starts may pass what the program started earlier, but only while a
    /// handler of the peer's is waiting in the library.
    #[must_use = "only the request tells of a failure; write `_ =` to go on without it"]
    pub fn send_active(&self, to: Peer, id: u32, data: Vec<u8>) -> Request {
        self.start(Some(to), Action::Active { handler: id }, data)
    }
}
