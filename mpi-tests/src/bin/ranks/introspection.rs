//! What a tool sees through MPI_T.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::ptr::null_mut;

use mpi::ffi;
use mpi::traits::CommunicatorCollectives;

use crate::channel::channel;
use crate::request::Request;
use crate::session::{rank, world};

cases![counted_traffic];

/// Rank 0 sends 100 messages of 100 bytes, which wait unmatched, and 3 of a million bytes.
/// Rank 1 prints each of tagmq's performance variables before it receives them, and after.
fn counted_traffic() {
    // A tool starts before MPI does, so the plugin's variables are registered twice.
    // SAFETY: the result is writable.
    unsafe { ffi::MPI_T_init_thread(ffi::RSMPI_THREAD_SINGLE, &mut 0) };
    world().barrier();
    let variables = Variables::start();
    world().barrier();
    let sizes = [[100].repeat(100), [1_000_000].repeat(3)].concat();
    if rank() == 0 {
        let start = |&bytes| channel(1, 1).start(bytes, 0);
        let mut sends: Vec<_> = sizes.iter().map(start).collect();
        channel(1, 2).send(0, 0);
        sends.iter_mut().for_each(Request::finish);
        variables.print("sender");
    } else {
        channel(0, 2).expect(0, 0);
        variables.print("waiting");
        for bytes in sizes {
            channel(0, 1).expect(bytes, 0);
        }
        variables.print("received");
    }
    world().barrier();
    // SAFETY: the interface was started above.
    assert_eq!(unsafe { ffi::MPI_T_finalize() }, 0);
}

struct Variables {
    session: ffi::MPI_T_pvar_session,
    handles: BTreeMap<String, ffi::MPI_T_pvar_handle>,
}

impl Variables {
    fn start() -> Self {
        let (mut session, mut count) = (null_mut(), 0);
        // SAFETY: both results are writable.
        unsafe {
            ffi::MPI_T_pvar_session_create(&mut session);
            ffi::MPI_T_pvar_get_num(&mut count);
        }
        let open = |index| {
            let name = name_of(index)?.strip_prefix("mtl_tagmq_")?.to_owned();
            let (mut handle, mut elements) = (null_mut(), 0);
            // SAFETY: the session is open, the variable is bound to no object, the rest is writable.
            unsafe {
                ffi::MPI_T_pvar_handle_alloc(
                    session,
                    index,
                    null_mut(),
                    &mut handle,
                    &mut elements,
                );
                // This is refused, harmlessly, for a variable that always runs.
                ffi::MPI_T_pvar_start(session, handle);
            }
            assert_eq!(elements, 1, "{name}");
            Some((name, handle))
        };
        let handles = (0..count).filter_map(open).collect();
        Self { session, handles }
    }

    fn print(&self, moment: &str) {
        let line = |(name, &handle): (&String, _)| {
            let mut value = 0u64;
            // SAFETY: the handle is this session's, and no counter is wider than the value.
            let error =
                unsafe { ffi::MPI_T_pvar_read(self.session, handle, (&raw mut value).cast()) };
            assert_eq!(error, 0, "{name}");
            format!("{moment} {name} = {value}\n")
        };
        print!("{}", self.handles.iter().map(line).collect::<String>());
    }
}

/// `None` for a variable whose component has been unloaded.
fn name_of(index: i32) -> Option<String> {
    let mut name = [0u8; 256];
    let (mut room, number) = (name.len() as i32, null_mut::<i32>());
    let (start, datatype, values, text) =
        (name.as_mut_ptr().cast(), null_mut(), null_mut(), null_mut());
    // SAFETY: the name has the room stated, and MPI skips results that are null.
    let error = unsafe {
        ffi::MPI_T_pvar_get_info(
            index, start, &mut room, number, number, datatype, values, text, number, number,
            number, number, number,
        )
    };
    let name = CStr::from_bytes_until_nul(&name).unwrap();
    (error == 0).then(|| name.to_string_lossy().into_owned())
}
