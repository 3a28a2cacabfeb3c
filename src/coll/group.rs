//! One member's view of its group, and the steps that every collective is made of.
//!
//! All members count the same steps. In a step a member may write, then post its stamp once, and
//! read what others have posted. It finishes reading before it begins the next step. Two rules
//! keep readers and writers apart, and every `unsafe` block in the algorithms rests on them:
//!
//! - A member reads only what lies behind a stamp of the current step.
//! - A member writes only a cell or slot whose last step every member has finished.
//!
//! A stamp names the call and its root as well as the step, so members in different calls wait.

use std::ops::Range;

use super::area::{Area, INLINE, LINE, MOST_SLOTS};

/// How a member waits for the others, and wakes them.
pub trait Scheduler {
    /// Returns once `is_ready`, which only `member` can bring about, or once any member has died.
    /// It calls `watch` between announcing that it will sleep and its last look.
    fn wait(
        &mut self,
        member: usize,
        is_ready: impl Fn() -> bool,
        watch: impl Fn(),
    ) -> Result<(), Failure>;

    /// The member may well be awake.
    fn wake(&mut self, member: usize);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The members gave different lengths.
    Length = 1,
    /// A member has died.
    Death = 2,
}

#[derive(Clone, Copy)]
pub(super) enum Call {
    Barrier = 1,
    Bcast,
    Reduce,
    Allreduce,
    Allgather,
    Alltoall,
}

const CALL_BITS: u32 = 3;
const ROOT_BITS: u32 = 12;

pub struct Group<A, S> {
    pub(super) area: A,
    pub scheduler: S,
    pub(super) me: usize,
    pub(super) size: usize,
    step: u64,
    /// Every member is known to have finished this step.
    done_by_all: u64,
    /// The current call and its root, as they stand in its stamps, and its length.
    signature: u64,
    len: u64,
    /// The last step to use each slot, in any region.
    slot_steps: [u64; MOST_SLOTS],
    next_slot: usize,
    last_root: usize,
    halves_taken: usize,
    first_region: usize,
    /// After a failure the members' steps may differ, so every later call fails too.
    failure: Option<Failure>,
}

/// Where the members put one step's payload.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Cells,
    /// A slot of each region. Regions are counted from the root's.
    Slot {
        index: usize,
        root: usize,
    },
    /// Half of each region. Pairs of members swap places each time that it comes round, since a
    /// line that a core has just read is the quickest for it to write.
    Half {
        index: usize,
        is_swapped: bool,
    },
}

impl Place {
    pub(super) fn unswapped(mut self) -> Self {
        if let Self::Half { is_swapped, .. } = &mut self {
            *is_swapped = false;
        }
        self
    }
}

impl<A: Area, S: Scheduler> Group<A, S> {
    /// # Safety
    /// The area must be new, as long as `Shape::area_len` says, and given to exactly one group
    /// for each member, with this `size`.
    pub unsafe fn new(area: A, scheduler: S, me: usize, size: usize) -> Self {
        assert!(me < size && (2..=A::SHAPE.most_members().min(1 << ROOT_BITS)).contains(&size));
        Self {
            area,
            scheduler,
            me,
            size,
            step: 0,
            done_by_all: 0,
            signature: 0,
            len: 0,
            slot_steps: [0; MOST_SLOTS],
            next_slot: 0,
            last_root: 0,
            halves_taken: 0,
            first_region: A::SHAPE.first_region(size),
            failure: None,
        }
    }

    #[inline(always)]
    pub(super) fn enter(&mut self, call: Call, root: usize, len: usize) -> Result<(), Failure> {
        assert!(root < self.size);
        self.signature = (root as u64) << CALL_BITS | call as u64;
        self.len = len as u64;
        self.failure.map_or(Ok(()), Err)
    }

    /// Begins a step in which we post nothing.
    #[inline(always)]
    pub(super) fn begin_reading(&mut self) {
        self.step += 1;
    }

    /// Begins a step, and waits until our cell for it is free.
    #[inline(always)]
    pub(super) fn begin(&mut self) -> Result<(), Failure> {
        self.step += 1;
        self.await_done(self.step.saturating_sub(A::SHAPE.cells as u64))
    }

    #[inline(always)]
    pub(super) fn post(&mut self) {
        let (me, step) = (self.me, self.step);
        self.area.store(A::SHAPE.length(me, step), self.len);
        self.area.store(A::SHAPE.stamp(me, step), self.stamp());
        // Nobody polls that one yet, so it will still be ours when we come to write it.
        self.area.prefetch_to_write(A::SHAPE.stamp(me, step + 2));
        self.wake_watchers();
    }

    #[inline(always)]
    pub(super) fn end(&mut self) {
        self.area.store(A::SHAPE.done(self.me), self.step);
        self.wake_watchers();
    }

    #[inline(always)]
    fn stamp(&self) -> u64 {
        self.step << (CALL_BITS + ROOT_BITS) | self.signature
    }

    /// Waits for the member's post, and returns the length that it gave to this call.
    #[inline(always)]
    pub(super) fn await_any_length(&mut self, member: usize) -> Result<usize, Failure> {
        let (at, stamp) = (A::SHAPE.stamp(member, self.step), self.stamp());
        if self.area.load(at) != stamp {
            self.wait(member, at, move |word| word == stamp)?;
        }
        Ok(self.area.load(A::SHAPE.length(member, self.step)) as usize)
    }

    #[inline(always)]
    pub(super) fn await_post(&mut self, member: usize) -> Result<(), Failure> {
        match self.await_any_length(member)? as u64 == self.len {
            true => Ok(()),
            false => Err(self.fail(Failure::Length)),
        }
    }

    /// Lets the cache misses for several members' stamps overlap.
    #[inline(always)]
    pub(super) fn prefetch_posts(&self, members: impl Iterator<Item = usize>) {
        members.for_each(|member| {
            self.area
                .prefetch_to_read(A::SHAPE.stamp(member, self.step));
        });
    }

    /// The first half of a barrier. What we have written is then the others' to read.
    #[inline(always)]
    pub(super) fn arrive(&mut self) -> Result<(), Failure> {
        if !self.is_flat() {
            let children = self.children(self.me, A::SHAPE.flat);
            self.prefetch_posts(children.clone());
            for child in children {
                self.await_post(child)?;
            }
        }
        self.post();
        Ok(())
    }

    /// The second half. What any member wrote before it arrived is then ours to read.
    #[inline(always)]
    pub(super) fn await_all(&mut self) -> Result<(), Failure> {
        if self.is_flat() {
            if self.size > 2 {
                self.prefetch_posts(self.others());
            }
            for member in self.others() {
                self.await_post(member)?;
            }
        } else if self.me != 0 {
            self.await_post(0)?;
        }
        self.note_all_posted();
        Ok(())
    }

    /// A member that has posted in this step has finished the one before.
    #[inline(always)]
    pub(super) fn note_all_posted(&mut self) {
        self.done_by_all = self.step - 1;
    }

    #[inline(always)]
    pub(super) fn is_flat(&self) -> bool {
        self.size <= A::SHAPE.flat
    }

    /// From the next member round, so that they do not all start on the same one.
    #[inline(always)]
    pub(super) fn others(&self) -> impl Iterator<Item = usize> + use<A, S> {
        let (me, size) = (self.me, self.size);
        (1..size).map(move |distance| wrap(me + distance, size))
    }

    /// In a tree that is numbered like a heap, from 0 at its root.
    #[inline(always)]
    pub(super) fn children(&self, parent: usize, radix: usize) -> Range<usize> {
        let first = parent * radix + 1;
        first.min(self.size)..(first + radix).min(self.size)
    }

    /// A place for `len` bytes from any member, in a stream to or from `root`. Only a writer waits
    /// for it to be free.
    #[inline(always)]
    pub(super) fn take_slot(
        &mut self,
        len: usize,
        root: usize,
        is_writer: bool,
    ) -> Result<Place, Failure> {
        if len <= INLINE {
            return Ok(Place::Cells);
        }
        assert!(len <= A::SHAPE.slot_len);
        // When a pair changes roles, the new writer has just read the first slots.
        if self.size == 2 && std::mem::replace(&mut self.last_root, root) != root {
            self.next_slot = 0;
        }
        let index = self.next_slot;
        self.next_slot = (index + 1) % A::SHAPE.slots;
        let last_step = std::mem::replace(&mut self.slot_steps[index], self.step);
        if is_writer {
            self.await_done(last_step)?;
        }
        Ok(Place::Slot { index, root })
    }

    /// A place for `len` bytes from every member, which they may use for so many steps.
    #[inline(always)]
    pub(super) fn take_half(&mut self, len: usize, steps: u64) -> Result<Place, Failure> {
        if len <= INLINE && steps == 1 {
            return Ok(Place::Cells);
        }
        assert!(len <= A::SHAPE.half_len());
        let (index, is_swapped) = (self.halves_taken % 2, self.halves_taken / 2 % 2 == 1);
        self.halves_taken += 1;
        let half = A::SHAPE.slots / 2;
        let slot_steps = &mut self.slot_steps[index * half..][..half];
        let last_step = slot_steps.iter().copied().max().unwrap_or(0);
        slot_steps.fill(self.step + steps - 1);
        self.await_done(last_step)?;
        Ok(Place::Half { index, is_swapped })
    }

    /// The offset of what `writer` has for everybody.
    #[inline(always)]
    pub(super) fn offset(&self, place: Place, writer: usize) -> usize {
        match place {
            Place::Cells => A::SHAPE.payload(writer, self.step),
            Place::Slot { index, root } => {
                self.region(wrap(writer + self.size - root, self.size)) + index * A::SHAPE.slot_len
            }
            Place::Half { index, is_swapped } => {
                let region = (writer ^ usize::from(is_swapped)).min(self.size - 1);
                self.region(region) + index * A::SHAPE.half_len()
            }
        }
    }

    /// The offset of the `len` bytes that `writer` has for `reader` alone.
    #[inline(always)]
    pub(super) fn pair_offset(
        &self,
        place: Place,
        writer: usize,
        reader: usize,
        len: usize,
    ) -> usize {
        let Place::Half { index, is_swapped } = place else {
            let position = reader - usize::from(reader > writer);
            return self.offset(place, writer) + position * len;
        };
        let (row, column, pitch) = match (len <= LINE / 2, is_swapped) {
            // Short blocks share lines, which must then have one writer.
            (true, _) => (writer, reader, len),
            (false, true) => (reader, writer, len.next_multiple_of(LINE)),
            (false, false) => (writer, reader, len.next_multiple_of(LINE)),
        };
        self.region(row) + index * A::SHAPE.half_len() + column * pitch
    }

    /// The most that a half holds for each pair of members.
    #[inline(always)]
    pub(super) fn pair_capacity(&self) -> usize {
        A::SHAPE.half_len() / self.size / LINE * LINE
    }

    #[inline(always)]
    fn region(&self, index: usize) -> usize {
        self.first_region + index * A::SHAPE.region_len()
    }

    #[inline(always)]
    fn await_done(&mut self, step: u64) -> Result<(), Failure> {
        match step <= self.done_by_all {
            true => Ok(()),
            false => self.read_progress(step),
        }
    }

    #[inline(never)]
    fn read_progress(&mut self, needed: u64) -> Result<(), Failure> {
        // A writer that has caught up with a reader lets it gain some room. Otherwise it would
        // take the reader's counter out of that core's cache at every step.
        let roomy = needed + (self.step - needed) / 2;
        let mut least = self.step - 1;
        for member in self.others() {
            let at = A::SHAPE.done(member);
            let mut done = self.area.load(at);
            if done < needed {
                self.wait(member, at, move |done| done >= roomy)?;
                done = roomy;
            }
            least = least.min(done);
        }
        self.done_by_all = least;
        Ok(())
    }

    #[inline(always)]
    fn wait(
        &mut self,
        member: usize,
        at: usize,
        is_wanted: impl Fn(u64) -> bool,
    ) -> Result<(), Failure> {
        let area = &self.area;
        let (watchers, bit) = (A::SHAPE.watchers(member), 1 << (self.me % 64));
        let waited = self.scheduler.wait(
            member,
            || is_wanted(area.load(at)) || area.load(A::SHAPE.failure()) != 0,
            || {
                if area.load(watchers) & bit == 0 {
                    area.set_bits(watchers, bit);
                }
            },
        );
        if is_wanted(area.load(at)) {
            return Ok(());
        }
        let is_length = waited.is_ok() && area.load(A::SHAPE.failure()) == Failure::Length as u64;
        Err(self.fail(match is_length {
            true => Failure::Length,
            false => Failure::Death,
        }))
    }

    /// Also ends the waits of the others, since we will never post again.
    #[cold]
    fn fail(&mut self, failure: Failure) -> Failure {
        self.failure = Some(failure);
        self.area.store(A::SHAPE.failure(), failure as u64);
        self.others().for_each(|member| self.scheduler.wake(member));
        failure
    }

    /// No fence comes before this load. The sleeper closes the race, as it does for a message.
    #[inline(always)]
    fn wake_watchers(&mut self) {
        if self.area.load(A::SHAPE.watchers(self.me)) != 0 {
            self.wake_watchers_slowly();
        }
    }

    #[cold]
    fn wake_watchers_slowly(&mut self) {
        let bits = self.area.take_bits(A::SHAPE.watchers(self.me));
        self.others()
            .filter(|member| bits >> (member % 64) & 1 != 0)
            .for_each(|member| self.scheduler.wake(member));
    }
}

/// `index % size` with no division, for an index below twice the size.
#[inline(always)]
pub(super) fn wrap(index: usize, size: usize) -> usize {
    if index < size { index } else { index - size }
}

/// The length of a fragment in a stream of `len` bytes. There are several, so that the writer and
/// the reader work at once, but none so short that its stamp costs much.
#[inline(always)]
pub(super) fn fragment_len<A: Area>(len: usize) -> usize {
    let longest = A::SHAPE.slot_len;
    (len / 8).clamp(longest / 8, longest).next_multiple_of(LINE)
}
