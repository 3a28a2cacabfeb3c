//! The collectives that only move data: barrier, broadcast, allgather and all-to-all.

use super::area::{Area, INLINE, LINE};
use super::group::{Call, Failure, Group, Scheduler, fragment_len};

/// A member's own buffers, as numbered blocks of packed bytes. Each block is read, and written,
/// from its start to its end, but the blocks take turns.
pub trait Blocks {
    /// From the send buffer, which has one block unless the call is an all-to-all.
    fn read(&mut self, block: usize, offset: usize, into: &mut [u8]);
    /// To the receive buffer, which has one block for each member unless the call is a broadcast.
    fn write(&mut self, block: usize, offset: usize, from: &[u8]);
    /// Moves a part of the block that the member sends to itself.
    fn copy_own(&mut self, offset: usize, len: usize);
}

impl<A: Area, S: Scheduler> Group<A, S> {
    #[inline]
    pub fn barrier(&mut self) -> Result<(), Failure> {
        self.enter(Call::Barrier, 0, 0)?;
        self.begin()?;
        self.arrive()?;
        self.await_all()?;
        self.end();
        Ok(())
    }

    /// Returns the root's length. As with a message, a reader takes what it has room for.
    #[inline]
    pub fn bcast(
        &mut self,
        data: &mut impl Blocks,
        len: usize,
        root: usize,
    ) -> Result<usize, Failure> {
        self.enter(Call::Bcast, root, len)?;
        match self.me == root {
            true => self.send_bcast(data, len).map(|()| len),
            false => self.receive_bcast(data, len, root),
        }
    }

    #[inline(always)]
    fn send_bcast(&mut self, data: &mut impl Blocks, len: usize) -> Result<(), Failure> {
        let mut offset = 0;
        loop {
            let part = fragment_len::<A>(len).min(len - offset);
            self.begin()?;
            let place = self.take_slot(part, self.me, true)?;
            let at = self.offset(place, self.me);
            // SAFETY: we have just taken that place.
            unsafe { self.area.write(at, part, |into| data.read(0, offset, into)) };
            self.post();
            self.end();
            offset += part;
            if offset == len {
                return Ok(());
            }
        }
    }

    #[inline(always)]
    fn receive_bcast(
        &mut self,
        data: &mut impl Blocks,
        room: usize,
        root: usize,
    ) -> Result<usize, Failure> {
        let mut offset = 0;
        loop {
            self.begin_reading();
            let len = self.await_any_length(root)?;
            let part = fragment_len::<A>(len).min(len - offset);
            let place = self.take_slot(part, root, false)?;
            if offset < room {
                let (at, wanted) = (self.offset(place, root), part.min(room - offset));
                let copy = |from: &[u8]| data.write(0, offset, from);
                // SAFETY: the root has posted it.
                unsafe { self.area.read(at, wanted, copy) };
            }
            self.end();
            offset += part;
            if offset == len {
                return Ok(len);
            }
        }
    }

    /// `len` is that of one block.
    #[inline]
    pub fn allgather(&mut self, data: &mut impl Blocks, len: usize) -> Result<(), Failure> {
        self.enter(Call::Allgather, 0, len)?;
        if !self.is_flat() && len <= INLINE {
            return self.allgather_through_leaders(data, len);
        }
        let mut offset = 0;
        while offset < len {
            let part = A::SHAPE.half_len().min(len - offset);
            self.begin()?;
            let place = self.take_half(part, 1)?;
            let at = self.offset(place, self.me);
            // SAFETY: we have just taken that place.
            unsafe { self.area.write(at, part, |into| data.read(0, offset, into)) };
            self.arrive()?;
            data.copy_own(offset, part);
            self.await_all()?;
            for member in self.others() {
                let copy = |from: &[u8]| data.write(member, offset, from);
                // SAFETY: every member has arrived.
                unsafe { self.area.read(self.offset(place, member), part, copy) };
            }
            self.end();
            offset += part;
        }
        Ok(())
    }

    /// Short blocks would waste most of a line each, so the first of each team packs the team's.
    #[inline(never)]
    fn allgather_through_leaders(
        &mut self,
        data: &mut impl Blocks,
        len: usize,
    ) -> Result<(), Failure> {
        let (me, size, team_size) = (self.me, self.size, A::SHAPE.flat);
        let team_of = |leader: usize| leader..(leader + team_size).min(size);
        let is_leader = me.is_multiple_of(team_size);
        self.begin()?;
        let packed = self.take_slot(team_size * INLINE, 0, is_leader)?;
        let cells = self.take_slot(len, 0, true)?;
        let at = self.offset(if is_leader { packed } else { cells }, me);
        // SAFETY: we have just taken that place.
        unsafe { self.area.write(at, len, |into| data.read(0, 0, into)) };
        if is_leader {
            self.prefetch_posts(team_of(me).skip(1));
            for member in team_of(me).skip(1) {
                self.await_post(member)?;
                // SAFETY: the member has posted the one, and we have taken the other.
                unsafe {
                    self.area.read(self.offset(cells, member), len, |from| {
                        let copy = |into: &mut [u8]| crate::sys::copy::copy(into, from);
                        self.area.write(at + (member - me) * len, len, copy);
                    });
                }
            }
        }
        self.post();
        let leaders = (0..size).step_by(team_size);
        self.prefetch_posts(leaders.clone());
        for leader in leaders {
            self.await_post(leader)?;
            let team = team_of(leader);
            let spread = |from: &[u8]| {
                for (member, block) in team.clone().zip(from.chunks(len.max(1))) {
                    data.write(member, 0, block);
                }
            };
            let at = self.offset(packed, leader);
            // SAFETY: the leader has posted it.
            unsafe { self.area.read(at, team.len() * len, spread) };
        }
        self.note_all_posted();
        self.end();
        Ok(())
    }

    /// `len` is that of one block. A part of every block is read before that part of any is
    /// written, so the two buffers may be the same.
    #[inline]
    pub fn alltoall(&mut self, data: &mut impl Blocks, len: usize) -> Result<(), Failure> {
        self.enter(Call::Alltoall, 0, len)?;
        let (me, mut offset) = (self.me, 0);
        while offset < len {
            // Most calls are short, and are spared the division.
            let part = match len <= LINE {
                true => len,
                false => self.pair_capacity().min(len - offset),
            };
            self.begin()?;
            let place = self.take_half((self.size - 1) * part, 1)?;
            for member in self.others() {
                let at = self.pair_offset(place, me, member, part);
                let copy = |into: &mut [u8]| data.read(member, offset, into);
                // SAFETY: we have just taken that place.
                unsafe { self.area.write(at, part, copy) };
            }
            self.arrive()?;
            data.copy_own(offset, part);
            self.await_all()?;
            for member in self.others() {
                let at = self.pair_offset(place, member, me, part);
                let copy = |from: &[u8]| data.write(member, offset, from);
                // SAFETY: every member has arrived.
                unsafe { self.area.read(at, part, copy) };
            }
            self.end();
            offset += part;
        }
        Ok(())
    }
}
