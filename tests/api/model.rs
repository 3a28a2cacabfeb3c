//! What `docs/library.md` promises, with no transport, credit or time in it.

/// A tagged message, known by its place among those sent.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub number: u64,
    pub tag: u64,
    pub len: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Receive {
    pub tag: u64,
    pub mask: u64,
    pub message: Option<Message>,
}

/// The tagged messages from one endpoint to another.
#[derive(Default)]
pub struct Mailbox {
    /// Oldest first, both.
    pub unmatched: Vec<Message>,
    pub receives: Vec<Receive>,
    sent: u64,
}

impl Mailbox {
    pub fn send(&mut self, tag: u64, len: usize) -> Message {
        self.sent += 1;
        let number = self.sent;
        let message = Message { number, tag, len };
        self.offer(message);
        message
    }

    fn offer(&mut self, message: Message) {
        let wants = |it: &&mut Receive| it.message.is_none() && fits(message, it.tag, it.mask);
        match self.receives.iter_mut().find(wants) {
            Some(receive) => receive.message = Some(message),
            None => self.unmatched.push(message),
        }
        self.unmatched.sort_by_key(|message| message.number);
    }

    pub fn probe(&self, tag: u64, mask: u64) -> Option<Message> {
        (self.unmatched.iter().copied()).find(|&message| fits(message, tag, mask))
    }

    pub fn receive(&mut self, tag: u64, mask: u64) {
        let message = self.probe(tag, mask);
        (self.unmatched).retain(|other| message.is_none_or(|it| it.number != other.number));
        self.receives.push(Receive { tag, mask, message });
    }

    pub fn drop_receive(&mut self, index: usize) {
        if let Some(message) = self.receives.remove(index).message {
            self.offer(message);
        }
    }
}

impl Message {
    pub fn bytes(self) -> Vec<u8> {
        let mut bytes = vec![self.number as u8; self.len];
        bytes[..8].copy_from_slice(&self.number.to_le_bytes());
        bytes
    }
}

fn fits(message: Message, tag: u64, mask: u64) -> bool {
    (message.tag ^ tag) & mask == 0
}

/// What an active message does to its sender's word of the target's memory. It does not commute
/// with itself, a put or a get, so the word shows whether they all took effect in the order sent.
pub fn stir(word: u64, argument: u64) -> u64 {
    word.wrapping_mul(31).wrapping_add(argument)
}
