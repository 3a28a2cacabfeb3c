//! Telling the user why a collective has failed.

use std::ffi::c_int;

use super::group::Group;
use crate::coll::Failure;
use crate::openmpi::abi::{abi, ffi};
use crate::openmpi::check::Checked;
use crate::openmpi::output::say;
use crate::openmpi::plugin::Plugin;

/// Returns the error's code. Report the plugin's news before the program is given that.
#[cold]
pub fn explain(plugin: &mut Plugin, group: &Group, call: &str, failure: Failure) -> c_int {
    let comm = group.port.comm;
    let name = plugin.names.comm(comm.context());
    let what = match failure {
        Failure::Death => {
            plugin.attend();
            let gone = |peer: &&_| plugin.losses.has_gone(**peer);
            let gone = Vec::from_iter(comm.peers().iter().filter(gone).copied());
            if gone.is_empty() && !group.has_explained.replace(true) {
                // Another member noticed first, and the launcher should get to see the cause.
                plugin.worker.client_mut().owe_head_start();
                let text = format!("{call} fails, as another rank has lost a member of {name}");
                say::line(&plugin.names, &text);
            }
            (gone.into_iter()).for_each(|peer| plugin.explain_failure(Some(peer)));
            return abi().peer_failed;
        }
        Failure::Truncated if !comm.is_fatal(0) => return ffi::MPI_ERR_TRUNCATE as c_int,
        Failure::Truncated => "lengths that this rank has no room for",
        Failure::Length => "different lengths",
    };
    Checked::note_failure();
    if !group.has_explained.replace(true) {
        let text = format!(
            "the members of {name} have given {what} to a collective, so {call} fails; \
             check the counts and datatypes"
        );
        say::line(&plugin.names, &text);
    }
    ffi::MPI_ERR_TRUNCATE as c_int
}
