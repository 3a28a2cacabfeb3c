//! The few MPI calls that the benchmark makes, loaded at run time so that the program starts
//! without libmpi.
//!
//! Results are not checked: an error on `MPI_COMM_WORLD` ends the job inside the call.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::path::Path;
use std::ptr::null_mut;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use tagmq::internals::transport::Fault;

/// `MPI_ANY_SOURCE`, in the interface of `libmpi.so.40`.
pub const ANY_SOURCE: c_int = -1;

/// Above every other tag here, and within what any MPI allows.
const SIGNAL: c_int = 32767;
/// Where a component's name lies in it, in version 2.1 of the MCA.
const COMPONENT_NAME: usize = 84;

/// A type for which any bytes are a value.
pub trait Plain {}
impl Plain for u8 {}
impl Plain for u64 {}

/// Open MPI's handles are addresses, and null stands for an ignored status.
type Handle = *mut c_void;
type Buffer = *mut c_void;
type Query = unsafe extern "C" fn(Handle, *mut c_int) -> c_int;
type OnType = unsafe extern "C" fn(*mut Handle) -> c_int;
type Post = unsafe extern "C" fn(Buffer, c_int, Handle, c_int, c_int, Handle, *mut Handle) -> c_int;

/// One of the two ranks of a job.
pub struct Mpi {
    pub rank: c_int,
    pub peer: c_int,
    /// The name of the PML that Open MPI selected.
    pub layer: String,
    world: Handle,
    byte: Handle,
    word: Handle,
    sum: Handle,
    send: unsafe extern "C" fn(Buffer, c_int, Handle, c_int, c_int, Handle) -> c_int,
    receive: unsafe extern "C" fn(Buffer, c_int, Handle, c_int, c_int, Handle, Handle) -> c_int,
    post_send: Post,
    post_synchronous_send: Post,
    post_receive: Post,
    wait_all: unsafe extern "C" fn(c_int, *mut Handle, Handle) -> c_int,
    allreduce: unsafe extern "C" fn(Buffer, Buffer, c_int, Handle, Handle, Handle) -> c_int,
    vector: unsafe extern "C" fn(c_int, c_int, c_int, Handle, *mut Handle) -> c_int,
    commit: OnType,
    free: OnType,
    finalize: unsafe extern "C" fn() -> c_int,
}

impl Mpi {
    pub fn init(libmpi: &Path) -> Result<Self, Fault> {
        let loaded = Self::load(libmpi).map_err(|error| {
            let cause = format!("cannot load Open MPI's library: {error}");
            Fault::new(
                cause,
                "install Open MPI, or add its lib folder to LD_LIBRARY_PATH",
            )
        });
        match loaded? {
            (mpi, 2) => Ok(mpi),
            (_, ranks) => Err(Fault::new(
                format!("the benchmark needs 2 ranks, but has {ranks}"),
                "start it with `tagmq bench`, and give no number of ranks",
            )),
        }
    }

    /// Also returns the number of ranks.
    fn load(file: &Path) -> Result<(Self, c_int), libloading::Error> {
        type Init = unsafe extern "C" fn(*mut c_int, *mut *mut *mut c_char) -> c_int;
        // SAFETY: each symbol is given the type that mpi.h declares, and the library is leaked,
        // so they stay valid. Open MPI's components need its symbols to be global.
        unsafe {
            let library = Box::leak(Box::new(Library::open(Some(file), RTLD_NOW | RTLD_GLOBAL)?));
            let world = library.get::<Handle>(b"ompi_mpi_comm_world")?.into_raw();
            library.get::<Init>(b"MPI_Init")?(null_mut(), null_mut());
            let (mut rank, mut ranks) = (0, 0);
            library.get::<Query>(b"MPI_Comm_rank")?(world, &mut rank);
            library.get::<Query>(b"MPI_Comm_size")?(world, &mut ranks);
            let selected = library.get::<*const c_char>(b"mca_pml_base_selected_component")?;
            let layer = CStr::from_ptr(selected.into_raw().cast::<c_char>().add(COMPONENT_NAME));
            let mpi = Self {
                layer: layer.to_string_lossy().into(),
                byte: library.get::<Handle>(b"ompi_mpi_byte")?.into_raw(),
                rank,
                peer: 1 - rank,
                world,
                word: library.get::<Handle>(b"ompi_mpi_uint64_t")?.into_raw(),
                sum: library.get::<Handle>(b"ompi_mpi_op_sum")?.into_raw(),
                send: *library.get(b"MPI_Send")?,
                receive: *library.get(b"MPI_Recv")?,
                post_send: *library.get(b"MPI_Isend")?,
                post_synchronous_send: *library.get(b"MPI_Issend")?,
                post_receive: *library.get(b"MPI_Irecv")?,
                wait_all: *library.get(b"MPI_Waitall")?,
                allreduce: *library.get(b"MPI_Allreduce")?,
                vector: *library.get(b"MPI_Type_vector")?,
                commit: *library.get(b"MPI_Type_commit")?,
                free: *library.get(b"MPI_Type_free")?,
                finalize: *library.get(b"MPI_Finalize")?,
            };
            Ok((mpi, ranks))
        }
    }

    pub fn send(&self, data: &[u64], tag: c_int) {
        let (start, count) = (data.as_ptr().cast_mut().cast(), data.len() as c_int);
        // SAFETY: MPI reads `count` words, and only during the call.
        unsafe { (self.send)(start, count, self.word, self.peer, tag, self.world) };
    }

    pub fn receive(&self, data: &mut [u64], tag: c_int) {
        let (start, count) = (data.as_mut_ptr().cast(), data.len() as c_int);
        // SAFETY: MPI writes at most `count` words, and only during the call.
        unsafe {
            (self.receive)(
                start,
                count,
                self.word,
                self.peer,
                tag,
                self.world,
                null_mut(),
            )
        };
    }

    /// Adds up one word from each rank.
    pub fn sum(&self, mut word: u64) -> u64 {
        let mut sum = 0_u64;
        let (from, into) = ((&raw mut word).cast(), (&raw mut sum).cast());
        // SAFETY: MPI reads one word and writes the other, and only during the call.
        unsafe { (self.allreduce)(from, into, 1, self.word, self.sum, self.world) };
        sum
    }

    /// The other rank waits until rank `from` has come this far.
    pub fn signal(&self, from: c_int) {
        match self.rank == from {
            true => self.send(&[0], SIGNAL),
            false => self.receive(&mut [0], SIGNAL),
        }
    }

    /// The first word of each of `rows` rows of `width` words.
    pub fn column(&self, rows: usize, width: usize) -> Vector<'_> {
        self.vector(rows, 8, 8 * width)
    }

    /// `count` blocks of `len` bytes, each followed by a gap as long.
    pub fn blocks(&self, count: usize, len: usize) -> Vector<'_> {
        self.vector(count, len, 2 * len)
    }

    fn vector(&self, count: usize, len: usize, stride: usize) -> Vector<'_> {
        let mut datatype = null_mut();
        let [count_c, len_c, stride_c] = [count, len, stride].map(|it| it as c_int);
        // SAFETY: the first call makes the type that the second commits.
        unsafe {
            (self.vector)(count_c, len_c, stride_c, self.byte, &mut datatype);
            (self.commit)(&mut datatype);
        }
        Vector {
            mpi: self,
            datatype,
            span: (count - 1) * stride + len,
        }
    }

    /// Lets `post` start transfers, then waits for them all.
    pub fn batch<'data>(&self, post: impl FnOnce(&mut Batch<'_, 'data>)) {
        post(&mut Batch {
            mpi: self,
            requests: Vec::new(),
            buffers: PhantomData,
        });
    }

    pub fn finalize(self) {
        // SAFETY: no batch outlives `self`, so no request is pending.
        unsafe { (self.finalize)() };
    }
}

/// A derived datatype of evenly spaced blocks.
pub struct Vector<'mpi> {
    mpi: &'mpi Mpi,
    datatype: Handle,
    /// Bytes from its first to its last.
    span: usize,
}

impl Drop for Vector<'_> {
    fn drop(&mut self) {
        // SAFETY: the type is ours, and MPI keeps it for any transfer that still uses it.
        unsafe { (self.mpi.free)(&mut self.datatype) };
    }
}

/// Transfers under way, which keep their buffers borrowed.
pub struct Batch<'mpi, 'data> {
    mpi: &'mpi Mpi,
    requests: Vec<Handle>,
    buffers: PhantomData<&'data mut &'data ()>,
}

impl<'data> Batch<'_, 'data> {
    pub fn send<T: Plain>(&mut self, data: &'data [T], tag: c_int) {
        let data = (
            data.as_ptr().cast_mut().cast(),
            size_of_val(data),
            self.mpi.byte,
        );
        self.post(self.mpi.post_send, data, self.mpi.peer, tag);
    }

    pub fn send_synchronously(&mut self, data: &'data [u8]) {
        let data = (data.as_ptr().cast_mut(), data.len(), self.mpi.byte);
        self.post(self.mpi.post_synchronous_send, data, self.mpi.peer, 0);
    }

    pub fn receive<T: Plain>(&mut self, data: &'data mut [T], source: c_int, tag: c_int) {
        let data = (data.as_mut_ptr().cast(), size_of_val(data), self.mpi.byte);
        self.post(self.mpi.post_receive, data, source, tag);
    }

    pub fn send_blocks(&mut self, data: &'data [u8], blocks: &Vector<'_>) {
        let data = (data[..blocks.span].as_ptr().cast_mut(), 1, blocks.datatype);
        self.post(self.mpi.post_send, data, self.mpi.peer, 0);
    }

    pub fn receive_blocks(&mut self, data: &'data mut [u8], blocks: &Vector<'_>) {
        let data = (data[..blocks.span].as_mut_ptr(), 1, blocks.datatype);
        self.post(self.mpi.post_receive, data, self.mpi.peer, 0);
    }

    /// Sends the column at `from` in the grid, and receives another one at `into`.
    pub fn swap(&mut self, grid: &'data mut [u64], column: &Vector<'_>, from: usize, into: usize) {
        assert!(from != into && column.span <= size_of_val(&grid[from.max(into)..]));
        let (grid, peer) = (grid.as_mut_ptr(), self.mpi.peer);
        for (call, at) in [(self.mpi.post_receive, into), (self.mpi.post_send, from)] {
            self.post(
                call,
                (grid.wrapping_add(at).cast(), 1, column.datatype),
                peer,
                0,
            );
        }
    }

    fn post(&mut self, call: Post, data: (*mut u8, usize, Handle), rank: c_int, tag: c_int) {
        let (start, count, datatype) = (data.0.cast(), data.1 as c_int, data.2);
        let (world, mut request) = (self.mpi.world, null_mut());
        // SAFETY: the data is borrowed, mutably for a receive, until `drop` has waited.
        unsafe { call(start, count, datatype, rank, tag, world, &mut request) };
        self.requests.push(request);
    }
}

impl Drop for Batch<'_, '_> {
    fn drop(&mut self) {
        let (count, requests) = (self.requests.len() as c_int, self.requests.as_mut_ptr());
        // SAFETY: these are live requests, each waited for once.
        unsafe { (self.mpi.wait_all)(count, requests, null_mut()) };
    }
}
