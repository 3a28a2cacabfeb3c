//! The plugin that this program carries.

use std::fs;
use std::path::Path;

pub const FILE_NAME: &str = "mca_mtl_tagmq.so";
pub const CONTENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/mca_mtl_tagmq.so"));
pub const DIGEST: &str = env!("TAGMQ_PLUGIN_DIGEST");

pub fn holds_plugin(folder: &Path) -> bool {
    let file = folder.join(FILE_NAME);
    fs::symlink_metadata(&file).is_ok_and(|it| it.is_file() && it.len() == CONTENT.len() as u64)
        && fs::read(&file).is_ok_and(|bytes| bytes == CONTENT)
}
