//! Reads mpirun's own options. What follows a program's name is that program's business.

use std::ffi::OsString;
use std::fs;

use crate::flags;
use crate::forwarding::PRELOAD;
use crate::parameters::{Assignment, PREFIX, Place};

/// The options of any series that take one value. All take them with one dash or two.
const WITH_VALUE: &str = "am app bind-to c cartofile cf cpu-list cpu-set cpus-per-proc \
    cpus-per-rank debugger default-hostfile display dvm exec-agent forward-signals gpu-support H \
    hnp host hostfile add-host add-hostfile initial-errhandler keepalive launch-agent machinefile \
    map-by mapby bindto rankby max-restarts max-vm-size memory-alloc-kinds N n np npernode \
    npersocket ompi-server output output-directory output-filename path personality pmix-prefix \
    app-prefix ppr prefix preload-files pset rank-by rankfile report-events report-pid report-uri \
    rf rtos runtime-options set-env unset-env spawn-timeout stdin stream-buffering timeout tmpdir \
    tune wd wdir with-ft x xml-file xterm activate alloc-id alloc-refid app-pmix-prefix dvm-uri namespace \
    num-connect-retries pid session-id wait-to-connect";

/// The options are what the launcher needs to know of mpirun's command line.
#[derive(Default)]
pub struct Options {
    pub assignments: Vec<Assignment>,
    /// The values that `-x` gives `LD_PRELOAD`.
    pub preloads: Vec<Assignment>,
    /// The indices of the arguments that are tagmq's own flags, or their values.
    pub flag_words: Vec<usize>,
    /// One for each app context.
    pub programs: Vec<OsString>,
    pub has_launch_agent: bool,
}

impl Options {
    pub fn read(arguments: &[OsString]) -> Self {
        let mut options = Self::default();
        options.add(arguments, None);
        options
    }

    fn add(&mut self, arguments: &[OsString], app_file: Option<&str>) {
        let word = |at: usize| arguments.get(at).map(|word| word.to_string_lossy());
        let mut at = 0;
        while let Some(first) = word(at) {
            if !first.starts_with('-') || first == "--" {
                let program = arguments.get(at + usize::from(first == "--"));
                self.programs
                    .extend(program.filter(|it| *it != ":").cloned());
                let rest = arguments[at..].iter().position(|word| word == ":");
                at += rest.unwrap_or(arguments.len()) + 1;
                continue;
            }
            if let Some((flag, len)) = flags::read(&arguments[at..]).filter(|_| app_file.is_none())
            {
                self.assignments.push(flag);
                self.flag_words.extend(at..at + len);
                at += len;
                continue;
            }
            let option = first.trim_start_matches('-');
            let has_two = |option: &str| option.ends_with("mca") || option.ends_with("pend-env");
            let (option, value) = match option.split_once('=') {
                Some((option, value)) => (option, value.into()),
                None if has_two(option) || WITH_VALUE.split(' ').any(|it| it == option) => {
                    at += 1;
                    (option, word(at).unwrap_or_default())
                }
                None => (option, "".into()),
            };
            self.has_launch_agent |= option == "launch-agent" || value.ends_with("_launch_agent");
            let second = has_two(option).then(|| {
                at += 1;
                word(at)
            });
            let assigned = match option {
                "mca" | "gmca" | "omca" | "gomca" => second
                    .as_ref()
                    .and_then(|it| Some((&*value, it.as_deref()?))),
                "x" => value.strip_prefix(PREFIX).and_then(|it| it.split_once('=')),
                "with-ft" => Some(("mpi_ft_enable", &*value)),
                // A pipe is left for mpirun to read.
                _ if value.starts_with("/dev/") => None,
                "tune" => Some(("mca_base_envar_file_prefix", &*value)),
                "am" => Some(("mca_base_param_file_prefix", &*value)),
                "app" if app_file.is_none() => {
                    self.add_app_file(&value);
                    None
                }
                _ => None,
            };
            let assignment = |(name, value): (&str, &str)| Assignment {
                name: name.into(),
                value: value.into(),
                place: app_file.map_or(Place::Argument(at), |file| Place::AppFile(file.into())),
            };
            self.assignments.extend(assigned.map(assignment));
            let exported = value
                .split_once('=')
                .filter(|_| ["x", "set-env"].contains(&option));
            self.preloads
                .extend(exported.filter(|it| it.0 == PRELOAD).map(assignment));
            at += 1;
        }
    }

    /// A file that cannot be read is for mpirun to complain about.
    fn add_app_file(&mut self, file: &str) {
        let is_file = fs::metadata(file).is_ok_and(|it| it.is_file());
        let bytes = is_file.then(|| fs::read(file).ok()).flatten();
        for line in String::from_utf8_lossy(&bytes.unwrap_or_default()).lines() {
            let line = line.split('#').next().and_then(|it| it.split("//").next());
            let words = line.unwrap_or_default().split_whitespace();
            self.add(&Vec::from_iter(words.map(OsString::from)), Some(file));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    #[rstest]
    #[case(
        "-mca a 1 -x B=2 p : --gmca c 3 -x OMPI_MCA_d=5=6 q",
        "a=1 c=3 d=5=6",
        "p q"
    )]
    #[case("-n 2 --oversubscribe p --mca pml ob1 -x OMPI_MCA_a=1", "", "p")]
    #[case("--prtemca a 1 --np=2 --map-by node -- -p --mca b 2", "", "-p")]
    #[case("--tune=f -q p", "mca_base_envar_file_prefix=f", "p")]
    #[case(
        "-n 1 --report a --report-bindings p --report b",
        "mtl_tagmq_report=a",
        "p"
    )]
    #[case(
        "--prepend-env A b --dvm-uri u --report r p",
        "mtl_tagmq_report=r",
        "p"
    )]
    #[case("-n 1 --mca cut", "", "")]
    fn options_end_at_the_program(#[case] line: &str, #[case] set: &str, #[case] programs: &str) {
        let options = Options::read(&Vec::from_iter(line.split(' ').map(OsString::from)));
        let found = options.assignments.iter();
        let found = Vec::from_iter(found.map(|it| format!("{}={}", it.name, it.value)));
        assert_eq!(found.join(" "), set);
        assert_eq!(options.programs.join(" ".as_ref()), programs);
    }
}
