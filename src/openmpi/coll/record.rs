//! The request of a nonblocking or persistent collective.

use std::cell::{Cell, UnsafeCell};
use std::ffi::c_int;
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::group::Group;
use super::plan::Plan;
use super::step::{Outcome, Running, Step};
use crate::coll::nonblocking::run;
use crate::coll::{Awaited, Call, Task, Turn};
use crate::openmpi::abi::ffi::{self, ompi_request_t};
use crate::openmpi::abi::{SUCCESS, symbols};
use crate::openmpi::objects::any_request::{AnyRequest, COMPLETED, PENDING};
use crate::openmpi::objects::handles::HandleTable;
use crate::openmpi::objects::object;
use crate::openmpi::p2p::client::Completions;
use crate::openmpi::p2p::losses::Losses;
use crate::openmpi::p2p::request::Methods;
use crate::worker::Worker;

/// MPI's bindings take the request for an `ompi_coll_base_nbc_request_t`, and write to the rest of
/// that. Its length differs between series, and its constructor only clears it.
type Tail = [usize; 12];

/// A job is what a record is used for, from the call that makes the request until that is freed.
pub struct Job {
    /// The record holds the communicator, which holds the group.
    pub group: &'static Group,
    pub plan: Plan,
    pub turn: Cell<Turn>,
    pub holds_comm: bool,
}

/// A watch is how long the member that a call waits for has not polled.
#[derive(Clone, Copy)]
pub struct Watch {
    pub heartbeat: u32,
    pub since: Instant,
    pub patience: Duration,
}

/// A record is a request that Open MPI can hold, with the call that it stands for.
///
/// Records are used again but never freed. While one is active, all of it belongs to the lock.
#[repr(C)]
pub struct Record {
    base: UnsafeCell<ompi_request_t>,
    tail: UnsafeCell<Tail>,
    job: UnsafeCell<Option<Job>>,
    /// From a start to its end, the future borrows these two.
    task: UnsafeCell<Option<Task<'static>>>,
    call: UnsafeCell<Option<Call<'static>>>,
    future: UnsafeCell<Pin<Box<dyn Restart>>>,
    pub last_step: Cell<Step>,
    pub watch: Cell<Option<Watch>>,
}

type Work = (&'static Call<'static>, &'static Task<'static>);

/// Room for the future of `run`, whose type has no name, so that a start allocates nothing.
trait Restart: Future<Output = Outcome> {
    fn restart(self: Pin<&mut Self>, work: Option<Work>);
}

struct Room<M, F> {
    make: M,
    future: Option<F>,
}

impl<M, F: Future<Output = Outcome>> Future for Room<M, F> {
    type Output = Outcome;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome> {
        // SAFETY: the future is never moved out.
        let future = unsafe { self.map_unchecked_mut(|room| &mut room.future) };
        future.as_pin_mut().expect("it has started").poll(context)
    }
}

impl<M: Fn(Work) -> F, F: Future<Output = Outcome>> Restart for Room<M, F> {
    fn restart(self: Pin<&mut Self>, work: Option<Work>) {
        // SAFETY: the old future is dropped where it lies.
        let room = unsafe { self.get_unchecked_mut() };
        room.future = None;
        if let Some(work) = work {
            // SAFETY: the place is ours. An assignment would build the future elsewhere and copy it.
            unsafe { (&raw mut room.future).write(Some((room.make)(work))) };
        }
    }
}

impl Record {
    pub fn fits() -> bool {
        // SAFETY: a class's size never changes.
        let len = unsafe { (*symbols().ompi_coll_base_nbc_request_t_class).cls_sizeof };
        len <= size_of::<ompi_request_t>() + size_of::<Tail>()
    }

    #[cold]
    pub fn create() -> &'static Self {
        let record = Box::leak(Box::new(Self {
            // SAFETY: all zeroes are valid for this C structure.
            base: unsafe { mem::zeroed() },
            tail: Default::default(),
            job: None.into(),
            task: None.into(),
            call: None.into(),
            future: UnsafeCell::new(Box::pin(Room {
                make: |(call, task): Work| run(call, task),
                future: None,
            })),
            last_step: Cell::new(Step::Ended(Ok(()))),
            watch: Cell::new(None),
        }));
        // SAFETY: it is new, in its final place, and has room for an instance, as `fits` has found.
        unsafe {
            object::construct(
                record.raw().cast(),
                symbols().ompi_coll_base_nbc_request_t_class,
            )
        };
        record
    }

    /// # Safety
    /// It must be a record's.
    pub unsafe fn from_raw(request: *mut ompi_request_t) -> &'static Self {
        // SAFETY: a record begins with its request, and is never freed.
        unsafe { &*request.cast() }
    }

    pub fn raw(&self) -> *mut ompi_request_t {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    pub fn view(&self) -> AnyRequest {
        // SAFETY: it is never freed.
        unsafe { AnyRequest::new(self.raw()) }
    }

    /// # Safety
    /// The record must be idle, and the caller's alone. It is then complete and inactive.
    #[inline(always)]
    pub unsafe fn assign(&self, job: Job, is_persistent: bool, methods: Methods) {
        // SAFETY: nobody else uses it.
        unsafe {
            let base = &mut *self.raw();
            (base.req_type, base.req_persistent) = (ffi::OMPI_REQUEST_COLL, is_persistent);
            (base.req_state, base.req_complete) = (ffi::OMPI_REQUEST_INACTIVE, COMPLETED);
            (base.req_start, base.req_free, base.req_cancel) =
                (methods.start, methods.free, methods.cancel);
            base.req_mpi_object.comm = job.group.port.comm.raw();
            *self.tail.get() = Tail::default();
            self.job.get().write(Some(job));
        }
        self.set_error(SUCCESS);
    }

    /// # Safety
    /// The record must not be running, and the caller must be its only user. It is then idle.
    #[inline(always)]
    pub unsafe fn retire(&self) -> Option<Job> {
        // SAFETY: nobody else uses it, and nothing borrows the job.
        unsafe {
            let base = &mut *self.raw();
            (base.req_state, base.req_complete_cb) = (ffi::OMPI_REQUEST_INVALID, None);
            if base.req_f_to_c_index != ffi::MPI_UNDEFINED {
                HandleTable::requests().remove(&mut base.req_f_to_c_index);
            }
            (*self.job.get()).take()
        }
    }

    #[inline(always)]
    pub fn job(&'static self) -> &'static Job {
        // SAFETY: the job changes only while the record has one user, who holds no reference.
        unsafe { (*self.job.get()).as_ref() }.expect("the request has not been freed")
    }

    pub fn set_error(&self, error: c_int) {
        self.view().set_status(ffi::ompi_status_public_t {
            MPI_SOURCE: ffi::MPI_ANY_SOURCE,
            MPI_TAG: ffi::MPI_ANY_TAG,
            MPI_ERROR: error,
            _cancelled: 0,
            _ucount: 0,
        });
    }

    /// # Safety
    /// The record must not be running, nor anybody wait on it.
    #[inline(always)]
    pub unsafe fn activate(&self) {
        self.set_error(SUCCESS);
        let base = self.raw();
        // SAFETY: nobody else uses it.
        unsafe { ((*base).req_complete, (*base).req_state) = (PENDING, ffi::OMPI_REQUEST_ACTIVE) };
        self.last_step.set(Step::Ended(Ok(())));
    }

    /// # Safety
    /// The lock must be held, and the record must just have been activated.
    #[inline(always)]
    pub unsafe fn start(&'static self) {
        let Job {
            group, plan, turn, ..
        } = self.job();
        self.watch.set(None);
        // SAFETY: the job stays until the request is freed, and that is refused while it runs.
        unsafe {
            let task = &*(*self.task.get()).insert(plan.task(group));
            let process = &group.port.shared.process;
            let call = Call::new(process, &group.team, &group.port, turn.get(), task, None);
            let call = (*self.call.get()).insert(call);
            (*self.future.get()).as_mut().restart(Some((call, task)));
        }
    }

    /// # Safety
    /// The lock must be held, and the record must be running.
    #[inline(always)]
    pub unsafe fn step(&'static self, worker: &mut Worker<Completions>, losses: &Losses) -> Step {
        let Job { group, plan, .. } = self.job();
        // SAFETY: the lock is ours, and nothing that a step calls comes back to this record.
        unsafe {
            let (call, future) = (self.call(), &mut *self.future.get());
            let running = Running {
                group,
                function: plan.function(),
                call,
            };
            let mut outcome = Ok(());
            let awaited = running.attempt(worker, losses, || {
                let state = (future.as_mut()).poll(&mut Context::from_waker(Waker::noop()));
                state.map(|it| outcome = it).is_ready()
            });
            let step = awaited.map_or(Step::Ended(outcome), Step::Awaits);
            if let Step::Ended(_) = step {
                future.as_mut().restart(None);
                *self.call.get() = None;
            }
            self.last_step.set(step);
            step
        }
    }

    /// # Safety
    /// As for `step`. The result may be used only until the next step.
    pub unsafe fn call(&'static self) -> &'static Call<'static> {
        // SAFETY: it changes only at a start and at an end.
        unsafe { (*self.call.get()).as_ref() }.expect("it is running")
    }

    /// The rank that it waited for when it was last polled.
    pub fn awaited_rank(&self) -> Option<usize> {
        match self.last_step.get() {
            Step::Awaits(awaited) => Awaited::rank(awaited),
            Step::Ended(_) => None,
        }
    }
}
