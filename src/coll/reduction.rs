//! Reduce and allreduce, for operations that commute.
//!
//! The order in which the members' parts are combined depends only on the group's size, the
//! length and the root. So floating-point results are the same on every member and in every run.

use std::ops::Range;

use super::area::{Area, INLINE, LINE};
use super::group::{Call, Failure, Group, Place, Scheduler, fragment_len, wrap};
use crate::sys::copy::copy;

/// Combines arrays of elements, whose length must divide `LINE`.
pub trait Operation {
    /// Leaves `from op into` in `into`.
    fn combine(&self, from: &[u8], into: &mut [u8]);
}

impl<A: Area, S: Scheduler> Group<A, S> {
    /// Reading this much takes about as long as one more wait for a stamp.
    const WORTH_A_STEP: usize = A::SHAPE.slot_len / 4;

    /// With no `input`, the member's part is in `output`.
    #[inline]
    pub fn allreduce(
        &mut self,
        input: Option<&[u8]>,
        output: &mut [u8],
        operation: &impl Operation,
    ) -> Result<(), Failure> {
        let len = output.len();
        self.enter(Call::Allreduce, 0, len)?;
        let slot_len = A::SHAPE.slot_len;
        if self.is_flat() {
            // Slices spare each member the reading of all parts but two, and cost one more step.
            if len <= INLINE || len <= slot_len / 2 && (self.size - 2) * len <= Self::WORTH_A_STEP {
                return self.allreduce_directly(input, output, operation);
            }
        } else if len <= (self.size * LINE / 4).clamp(slot_len / 16, slot_len) {
            return self.allreduce_by_tree(input, output, operation);
        }
        self.allreduce_in_slices(input, output, operation)
    }

    /// Every member reads all the parts, and does the same arithmetic.
    #[inline(always)]
    fn allreduce_directly(
        &mut self,
        input: Option<&[u8]>,
        output: &mut [u8],
        operation: &impl Operation,
    ) -> Result<(), Failure> {
        let (me, len) = (self.me, output.len());
        self.begin()?;
        let place = self.take_half(len, 1)?;
        // SAFETY: we have just taken that place.
        unsafe { self.put(self.offset(place, me), input.unwrap_or(output)) };
        self.post();
        // Reading our own post back would be a cache miss, once a reader has taken the line.
        let mut saved = Aligned([0; INLINE]);
        let own = match (input, me) {
            (Some(input), 0) => {
                copy(output, input);
                None
            }
            (None, 1..) if len <= INLINE => {
                copy(&mut saved.0[..len], output);
                Some(&saved.0[..len])
            }
            _ => input,
        };
        self.await_all()?;
        // SAFETY: every member has posted.
        unsafe {
            if me != 0 {
                self.get(self.offset(place, 0), output);
            }
            for member in 1..self.size {
                match own.filter(|_| member == me) {
                    Some(own) => operation.combine(own, output),
                    None => self.fold(self.offset(place, member), output, operation),
                }
            }
        }
        self.end();
        Ok(())
    }

    /// The parts go up a tree to the first member, and all read the result from there.
    #[inline(never)]
    fn allreduce_by_tree(
        &mut self,
        input: Option<&[u8]>,
        output: &mut [u8],
        operation: &impl Operation,
    ) -> Result<(), Failure> {
        let radix = self.radix(output.len());
        self.begin()?;
        let place = self.take_slot(output.len(), 0, true)?;
        if self.me == 0 {
            if let Some(input) = input {
                copy(output, input);
            }
            self.fold_at_root(place, radix, output, operation)?;
            // SAFETY: we have taken that place.
            unsafe { self.put(self.offset(place, 0), output) };
            self.post();
        } else {
            self.pass_up(place, 0, radix, input.unwrap_or(output), operation)?;
            self.await_post(0)?;
            // SAFETY: the first member has posted it.
            unsafe { self.get(self.offset(place, 0), output) };
        }
        self.note_all_posted();
        self.end();
        Ok(())
    }

    /// Each member reduces one slice of the data, and then reads the others' results.
    #[inline(never)]
    fn allreduce_in_slices(
        &mut self,
        input: Option<&[u8]>,
        output: &mut [u8],
        operation: &impl Operation,
    ) -> Result<(), Failure> {
        let (me, size, len) = (self.me, self.size, output.len());
        let mut start = 0;
        while start < len {
            let pitch = (len - start).div_ceil(size).next_multiple_of(LINE);
            let pitch = pitch.min(self.pair_capacity());
            let slice = |owner: usize| -> Range<usize> {
                (start + owner * pitch).min(len)..(start + (owner + 1) * pitch).min(len)
            };
            self.begin()?;
            // The result comes back in a line that its reader wrote, so there is nothing to swap.
            let place = self.take_half(size * pitch, 2)?.unswapped();
            let result_of = |group: &Self, owner: usize| {
                group.pair_offset(place, wrap(owner + 1, size), owner, pitch)
            };
            let parts = input.unwrap_or(output);
            for owner in self.others().filter(|&owner| !slice(owner).is_empty()) {
                let at = self.pair_offset(place, me, owner, pitch);
                // SAFETY: we have just taken that place.
                unsafe { self.put(at, &parts[slice(owner)]) };
            }
            self.arrive()?;
            self.await_all()?;
            if !slice(me).is_empty() {
                // SAFETY: every member has arrived, and what it wrote for us is ours alone until
                // we arrive again.
                unsafe {
                    self.area
                        .write(result_of(self, me), slice(me).len(), |sum| {
                            operation.combine(&parts[slice(me)], sum);
                            for member in self.others().skip(1) {
                                self.fold(
                                    self.pair_offset(place, member, me, pitch),
                                    sum,
                                    operation,
                                );
                            }
                        });
                    // Before anyone else reads it, and takes it out of our cache.
                    self.get(result_of(self, me), &mut output[slice(me)]);
                }
            }
            self.end();

            self.begin()?;
            self.arrive()?;
            self.await_all()?;
            for owner in self.others().filter(|&owner| !slice(owner).is_empty()) {
                // SAFETY: every member has arrived again, and we took the place for both steps.
                unsafe { self.get(result_of(self, owner), &mut output[slice(owner)]) };
            }
            self.end();
            start += size * pitch;
        }
        Ok(())
    }

    /// The root's side of a reduce. With no `input`, its part is in `output`.
    #[inline]
    pub fn reduce_here(
        &mut self,
        input: Option<&[u8]>,
        output: &mut [u8],
        operation: &impl Operation,
    ) -> Result<(), Failure> {
        let len = output.len();
        self.enter(Call::Reduce, self.me, len)?;
        let (radix, mut offset) = (self.radix(len), 0);
        while offset < len {
            let part = offset..len.min(offset + fragment_len::<A>(len));
            offset = part.end;
            self.begin_reading();
            let place = self.take_slot(part.len(), self.me, false)?;
            if let Some(input) = input {
                copy(&mut output[part.clone()], &input[part.clone()]);
            }
            self.fold_at_root(place, radix, &mut output[part], operation)?;
            self.note_all_posted();
            self.end();
        }
        Ok(())
    }

    /// Every other member's side of a reduce.
    #[inline]
    pub fn reduce_to(
        &mut self,
        root: usize,
        input: &[u8],
        operation: &impl Operation,
    ) -> Result<(), Failure> {
        assert!(root != self.me);
        self.enter(Call::Reduce, root, input.len())?;
        let radix = self.radix(input.len());
        for part in input.chunks(fragment_len::<A>(input.len())) {
            self.begin()?;
            let place = self.take_slot(part.len(), root, true)?;
            self.pass_up(place, root, radix, part, operation)?;
            self.end();
        }
        Ok(())
    }

    /// A wide tree has fewer waits in a row, and a narrow one shares out the reading.
    #[inline(always)]
    fn radix(&self, len: usize) -> usize {
        match len <= INLINE {
            true => A::SHAPE.flat,
            false => (Self::WORTH_A_STEP / 2 / len).clamp(2, A::SHAPE.flat),
        }
    }

    #[inline(always)]
    fn fold_at_root(
        &mut self,
        place: Place,
        radix: usize,
        sum: &mut [u8],
        operation: &impl Operation,
    ) -> Result<(), Failure> {
        for child in self.await_children(self.me, radix)? {
            // SAFETY: the child has posted it.
            unsafe { self.fold(self.offset(place, child), sum, operation) };
        }
        Ok(())
    }

    /// Posts the sum of our part and our children's posts, in a place that we have taken.
    #[inline(always)]
    fn pass_up(
        &mut self,
        place: Place,
        root: usize,
        radix: usize,
        part: &[u8],
        operation: &impl Operation,
    ) -> Result<(), Failure> {
        let children = self.await_children(root, radix)?;
        // SAFETY: the children have posted theirs, and our caller has taken ours.
        unsafe {
            let at = self.offset(place, self.me);
            self.area.write(at, part.len(), |sum| {
                copy(sum, part);
                children.for_each(|child| self.fold(self.offset(place, child), sum, operation));
            });
        }
        self.post();
        Ok(())
    }

    /// Returns them too.
    #[inline(always)]
    fn await_children(
        &mut self,
        root: usize,
        radix: usize,
    ) -> Result<impl Iterator<Item = usize> + use<A, S>, Failure> {
        let size = self.size;
        let children = self.children(wrap(self.me + size - root, size), radix);
        let children = children.map(move |child| wrap(root + child, size));
        self.prefetch_posts(children.clone().skip(1));
        for child in children.clone() {
            self.await_post(child)?;
        }
        Ok(children)
    }

    /// # Safety
    /// As for `Area::write`.
    #[inline(always)]
    unsafe fn put(&self, at: usize, from: &[u8]) {
        // SAFETY: our caller's promise is the same.
        unsafe { self.area.write(at, from.len(), |into| copy(into, from)) }
    }

    /// # Safety
    /// As for `Area::read`.
    #[inline(always)]
    unsafe fn get(&self, at: usize, into: &mut [u8]) {
        // SAFETY: our caller's promise is the same.
        unsafe { self.area.read(at, into.len(), |from| copy(into, from)) }
    }

    /// # Safety
    /// As for `Area::read`.
    #[inline(always)]
    unsafe fn fold(&self, at: usize, sum: &mut [u8], operation: &impl Operation) {
        let len = sum.len();
        // SAFETY: our caller's promise is the same.
        unsafe { self.area.read(at, len, |from| operation.combine(from, sum)) }
    }
}

/// As strictly as any element needs.
#[repr(align(16))]
struct Aligned([u8; INLINE]);
