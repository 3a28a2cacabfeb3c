//! The script that checks or unpacks the plugin on a host which may not have this program.

use std::env;
use std::path::Path;

use super::file::FILE_NAME;
use super::ownership::{Trusted, user};

/// For a POSIX shell. It fails, and names the host, unless the folder is fit to load.
pub fn host_script(folder: &Path) -> String {
    let trusted = Trusted::here();
    // The user may have another number there.
    let users = trusted.users.iter().filter(|&&it| it == 0 || it != user());
    let program = env::current_exe().unwrap_or_default();
    let variables = [
        ("program", program.to_string_lossy().into()),
        ("folder", folder.to_string_lossy().into()),
        ("file", FILE_NAME.into()),
        ("users", users.map(|it| format!("! -user {it} ")).collect()),
        (
            "groups",
            trusted
                .groups()
                .map(|it| format!("! -group {it} "))
                .collect(),
        ),
    ];
    let variables =
        variables.map(|(name, value): (_, String)| format!("{name}={}\n", quote(&value)));
    let lines = include_str!("other_hosts.sh").lines().map(str::trim);
    let lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    variables.concat() + &Vec::from_iter(lines).join("\n")
}

/// Runs a script from any login shell, csh included, which exits if the script fails.
///
/// Open MPI splits the command at spaces, and passes it on between double quotes. So whatever
/// would not survive that is written in octal.
pub fn for_login_shell(script: &str) -> String {
    let mut text = String::new();
    for byte in script.bytes() {
        match byte {
            b' ' if !text.ends_with(' ') => text.push(' '),
            b'#'..=b'~' if !b"$'\\`".contains(&byte) => text.push(byte.into()),
            _ => text += &format!("\\0{byte:03o}"),
        }
    }
    format!("printf %b '{text}' | sh || exit 1")
}

/// For a POSIX shell.
pub fn quote(text: &str) -> String {
    let quoted = shlex::Quoter::new().allow_nul(true).quote(text);
    quoted.unwrap_or_default().into()
}
