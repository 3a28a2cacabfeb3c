//! One rank of `tagmq bench`, and the lines in which it reports to the command.

use std::path::Path;

use tagmq::internals::transport::Fault;

use super::cases::{self, CASES};
use super::check;
use super::mpi::Mpi;

/// Each starts a line of results, since mpirun's options may add output of their own.
pub const LAYER: &str = "bench layer:";
pub const CHECKED: &str = "bench checked:";
pub const SECONDS: &str = "bench seconds:";
pub const WRONG: &str = "bench wrong:";

/// Either checks the data or times the cases.
pub fn run(libmpi: &Path, is_check: bool) -> Result<(), Fault> {
    let mpi = Mpi::init(libmpi)?;
    let say = |mark: &str, text: String| {
        if mpi.rank == 0 {
            println!("{mark} {text}");
        }
    };
    let wrong = |detail: String| {
        let cause = format!("rank {} received wrong data: {detail}", mpi.rank);
        println!("{WRONG} {cause}");
        Fault::new(cause, "do not rely on this layer")
    };
    if is_check {
        let checked = check::run(&mpi).map_err(wrong)?;
        let (messages, mebibytes) = (checked.messages, checked.bytes >> 20);
        say(
            CHECKED,
            format!("{messages} messages, {mebibytes} MiB in all"),
        );
    } else {
        say(LAYER, mpi.layer.clone());
        for case in &CASES {
            let seconds = cases::median(&mpi, case);
            let seconds =
                seconds.ok_or_else(|| wrong(format!("while timing \"{}\"", case.name)))?;
            say(SECONDS, format!("{seconds:e}"));
        }
    }
    mpi.finalize();
    Ok(())
}
