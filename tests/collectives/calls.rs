//! Makes one call as one member, on data that every member can work out, and checks the result.

use tagmq::internals::coll::{Area, Blocks, Failure, Group, Operation, Scheduler};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Barrier,
    Bcast,
    Reduce,
    Allreduce,
    Allgather,
    Alltoall,
}

impl Kind {
    pub const ALL: [Self; 6] = [
        Self::Barrier,
        Self::Bcast,
        Self::Reduce,
        Self::Allreduce,
        Self::Allgather,
        Self::Alltoall,
    ];
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub kind: Kind,
    /// A multiple of 8 for a reduction.
    pub len: usize,
    pub root: usize,
    pub is_in_place: bool,
    /// Makes each call's data its own.
    pub salt: u64,
}

impl Call {
    pub fn new(kind: Kind, len: usize) -> Self {
        Self {
            kind,
            len,
            root: 0,
            is_in_place: false,
            salt: len as u64,
        }
    }

    /// What `from` has for `to`.
    pub fn block(self, from: usize, to: usize) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        fastrand::Rng::with_seed(self.salt << 24 ^ (from << 12 | to) as u64).fill(&mut bytes);
        bytes
    }

    pub fn make<A: Area, S: Scheduler>(
        self,
        group: &mut Group<A, S>,
        me: usize,
        size: usize,
    ) -> Result<(), Failure> {
        let (len, root) = (self.len, self.root);
        let all = |block: &dyn Fn(usize) -> Vec<u8>| Vec::from_iter((0..size).map(block));
        let blank = || vec![vec![0xEE; len]; size];
        let (got, wanted) = match self.kind {
            Kind::Barrier => return group.barrier(),
            Kind::Reduce | Kind::Allreduce => return self.reduce(group, me, size),
            Kind::Bcast => {
                let wanted = vec![self.block(root, 0)];
                let mut data = Buffers::new(None, vec![self.block(me, 0)], 0, 0);
                assert_eq!(group.bcast(&mut data, len, root)?, len);
                (data.output, wanted)
            }
            Kind::Allgather => {
                let mut data = Buffers::new(Some(vec![self.block(me, 0)]), blank(), 0, me);
                group.allgather(&mut data, len)?;
                (data.output, all(&|from| self.block(from, 0)))
            }
            Kind::Alltoall => {
                let input = all(&|to| self.block(me, to));
                let mut data = match self.is_in_place {
                    true => Buffers::new(None, input, me, me),
                    false => Buffers::new(Some(input), blank(), me, me),
                };
                group.alltoall(&mut data, len)?;
                (data.output, all(&|from| self.block(from, me)))
            }
        };
        assert!(
            got == wanted,
            "member {me} of {size} got wrong data: {self:?}"
        );
        Ok(())
    }

    fn reduce<A: Area, S: Scheduler>(
        self,
        group: &mut Group<A, S>,
        me: usize,
        size: usize,
    ) -> Result<(), Failure> {
        let part = self.block(me, 0);
        let (input, mut output) = match self.is_in_place {
            true => (None, part.clone()),
            false => (Some(&part[..]), vec![0xEE; self.len]),
        };
        match self.kind {
            Kind::Reduce if me != self.root => return group.reduce_to(self.root, &part, &SUM),
            Kind::Reduce => group.reduce_here(input, &mut output, &SUM)?,
            _ => group.allreduce(input, &mut output, &SUM)?,
        }
        // Working the sum out on each of many members would take most of the tests' time.
        if size > 200 && me % 32 != self.root % 32 {
            return Ok(());
        }
        let mut wanted = vec![0; self.len];
        (0..size).for_each(|from| SUM.combine(&self.block(from, 0), &mut wanted));
        assert!(
            output == wanted,
            "member {me} of {size} got a wrong sum: {self:?}"
        );
        Ok(())
    }
}

/// An operation on 64-bit words.
pub struct Words(pub fn(u64, u64) -> u64);

const SUM: Words = Words(u64::wrapping_add);

impl Operation for Words {
    fn combine(&self, from: &[u8], into: &mut [u8]) {
        let ((from, []), (into, [])) = (from.as_chunks(), into.as_chunks_mut()) else {
            panic!("an element was cut in two");
        };
        assert_eq!(from.len(), into.len());
        for (from, into) in from.iter().zip(into) {
            *into = self.0(u64::from_ne_bytes(*from), u64::from_ne_bytes(*into)).to_ne_bytes();
        }
    }
}

/// Insists that each block is read, and written, in order.
pub struct Buffers {
    /// `None` if the output is the input too.
    input: Option<Vec<Vec<u8>>>,
    pub output: Vec<Vec<u8>>,
    own: (usize, usize),
    read: Vec<usize>,
    written: Vec<usize>,
}

impl Buffers {
    pub fn new(input: Option<Vec<Vec<u8>>>, output: Vec<Vec<u8>>, from: usize, to: usize) -> Self {
        Self {
            read: vec![0; output.len()],
            written: vec![0; output.len()],
            own: (from, to),
            input,
            output,
        }
    }
}

impl Blocks for Buffers {
    fn read(&mut self, block: usize, offset: usize, into: &mut [u8]) {
        assert_eq!(self.read[block], offset);
        self.read[block] += into.len();
        let from = &self.input.as_ref().unwrap_or(&self.output)[block];
        into.copy_from_slice(&from[offset..][..into.len()]);
    }

    fn write(&mut self, block: usize, offset: usize, from: &[u8]) {
        assert_eq!(self.written[block], offset);
        self.written[block] += from.len();
        self.output[block][offset..][..from.len()].copy_from_slice(from);
    }

    fn copy_own(&mut self, offset: usize, len: usize) {
        if let Some(input) = &self.input {
            let part = input[self.own.0][offset..][..len].to_vec();
            self.write(self.own.1, offset, &part);
        }
    }
}
