//! The plugin that this program carries.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

pub const FILE_NAME: &str = "mca_mtl_tagmq.so";
pub const CONTENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/mca_mtl_tagmq.so"));
pub const DIGEST: &str = env!("TAGMQ_PLUGIN_DIGEST");

pub fn holds_plugin(folder: &Path) -> bool {
    let file = folder.join(FILE_NAME);
    // In pieces, since every launch would otherwise pay a page fault for each 4 KiB.
    let is_same = |mut file: File| {
        let mut room = vec![0; 1 << 16];
        CONTENT.chunks(room.len()).all(|piece| {
            let room = &mut room[..piece.len()];
            file.read_exact(room).is_ok() && room == piece
        })
    };
    fs::symlink_metadata(&file).is_ok_and(|it| it.is_file() && it.len() == CONTENT.len() as u64)
        && File::open(&file).is_ok_and(is_same)
}
