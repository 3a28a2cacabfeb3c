//! The command line.

use clap::Parser;

/// Runs MPI programs on tagmq.
#[derive(Parser)]
#[command(version)]
struct Arguments {}

fn main() {
    Arguments::parse();
}
