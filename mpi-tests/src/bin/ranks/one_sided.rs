//! Windows and MPI-IO, which run above the messaging layer.

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;

use mpi::ffi;
use mpi::traits::{AsRaw, CommunicatorCollectives, Equivalence};

use crate::payload::{Layout, Payload, pattern};
use crate::request::Status;
use crate::session::{neighbours, rank, ranks, world};

cases![windows, files];

const BYTES: usize = 200_000;

fn windows() {
    let (next, previous) = neighbours();
    let (byte, word) = (
        u8::equivalent_datatype().as_raw(),
        u64::equivalent_datatype().as_raw(),
    );
    let mut exposed = vec![0u8; BYTES];
    let mut sent = Payload::filled(Layout::Strided, BYTES, rank() as u64);
    let mut fetched = Payload::blank(Layout::Plain, BYTES);
    with_window(&mut exposed, |window| {
        let (put, get) = (sent.arguments(), fetched.arguments());
        // SAFETY: each transfer fits the window, and a fence ends it while its buffer lives.
        unsafe {
            ffi::MPI_Win_fence(0, window);
            ffi::MPI_Put(put.0, put.1, put.2, next, 0, BYTES as i32, byte, window);
            ffi::MPI_Win_fence(0, window);
            ffi::MPI_Get(get.0, get.1, get.2, next, 0, BYTES as i32, byte, window);
            ffi::MPI_Win_fence(ffi::MPI_MODE_NOSUCCEED as i32, window);
        }
    });
    assert!(exposed == pattern(BYTES, previous as u64));
    fetched.assert_holds(BYTES, rank() as u64);

    const TURNS: u64 = 10;
    let mut counter = [0; 8];
    with_window(&mut counter, |window| {
        let (one, mut before) = (1u64, 0u64);
        let (one, before) = ((&raw const one).cast(), (&raw mut before).cast());
        for _ in 0..TURNS {
            // SAFETY: the window holds one word, and the unlock ends the transfer.
            unsafe {
                ffi::MPI_Win_lock(ffi::MPI_LOCK_EXCLUSIVE as i32, 0, 0, window);
                ffi::MPI_Fetch_and_op(one, before, word, 0, 0, ffi::RSMPI_SUM, window);
                ffi::MPI_Win_unlock(0, window);
            }
        }
        world().barrier();
    });
    let due = if rank() == 0 {
        TURNS * ranks() as u64
    } else {
        0
    };
    assert_eq!(u64::from_ne_bytes(counter), due);
}

fn with_window(memory: &mut [u8], work: impl FnOnce(ffi::MPI_Win)) {
    let (start, bytes) = (memory.as_mut_ptr().cast(), memory.len() as ffi::MPI_Aint);
    // SAFETY: the memory is borrowed for as long as the window lives.
    unsafe {
        let mut window = ffi::RSMPI_WIN_NULL;
        ffi::MPI_Win_create(
            start,
            bytes,
            1,
            ffi::RSMPI_INFO_NULL,
            world().as_raw(),
            &mut window,
        );
        work(window);
        ffi::MPI_Win_free(&mut window);
    }
}

/// Each rank reads what its neighbour wrote, both in collective calls.
fn files() {
    let path = std::env::current_dir().unwrap().join("data");
    let path = CString::new(path.into_os_string().into_vec()).unwrap();
    let (next, _) = neighbours();
    let offset = |rank: i32| (rank as usize * BYTES) as ffi::MPI_Offset;
    let mut written = Payload::filled(Layout::Strided, BYTES, rank() as u64);
    let mut read = Payload::blank(Layout::Plain, BYTES);
    let (out, into) = (written.arguments(), read.arguments());
    let mode = (ffi::MPI_MODE_CREATE | ffi::MPI_MODE_RDWR | ffi::MPI_MODE_DELETE_ON_CLOSE) as i32;
    // SAFETY: the arguments describe the payloads' memory, and the file is open while it is used.
    let status = unsafe {
        let (mut file, info) = (ffi::RSMPI_FILE_NULL, ffi::RSMPI_INFO_NULL);
        assert_eq!(
            ffi::MPI_File_open(world().as_raw(), path.as_ptr(), mode, info, &mut file),
            0
        );
        let status = Status::of(|status| {
            ffi::MPI_File_write_at_all(file, offset(rank()), out.0, out.1, out.2, status)
        });
        assert_eq!((status.error, ffi::MPI_File_sync(file)), (0, 0));
        world().barrier();
        let status = Status::of(|status| {
            ffi::MPI_File_read_at_all(file, offset(next), into.0, into.1, into.2, status)
        });
        assert_eq!(ffi::MPI_File_close(&mut file), 0);
        status
    };
    status.assert_delivered(&read, BYTES, next as u64);
}
