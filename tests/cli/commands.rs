//! The commands other than `run`.

use rstest::rstest;
use tagmq::internals::settings::TABLE;
use tagmq::internals::transport::Kind;

use crate::user::{TAGMQ, User};

#[path = "../common/libraries.rs"]
mod libraries;

const HIDDEN: [&str; 5] = [
    "bench-rank",
    "print-plugin",
    "print-manual",
    "read-parameters",
    "unpack",
];

#[test]
fn version_is_the_packages() {
    let expected = concat!("tagmq ", env!("CARGO_PKG_VERSION"), "\n");
    assert_eq!(User::new().sh("tagmq --version").passed(), expected);
}

#[rstest]
#[case("tagmq --help")]
#[case("tagmq completions bash >script; bash -n script; cat script")]
#[case("tagmq print-manual | tr -d '\\\\'")]
#[case("tagmq completions zsh")]
#[case("tagmq completions fish")]
fn only_public_commands_are_offered(#[case] script: &str) {
    let text = User::new().sh(script).passed();
    for command in ["run", "srun", "env", "info", "bench", "completions"] {
        assert!(text.contains(command), "no {command} in {text}");
    }
    assert!(
        !HIDDEN.iter().any(|command| text.contains(command)),
        "{text}"
    );
}

#[rstest]
fn misuse_prints_the_usage(#[values("", "run", "rnu -n 2", "env now")] arguments: &str) {
    let outcome = User::new().sh(&format!("tagmq {arguments}"));
    assert!(
        outcome.status == Some(2) && outcome.stderr.contains("Usage:"),
        "{outcome:#?}"
    );
}

#[test]
fn env_may_be_applied_twice() {
    let user = User::new();
    let again = user.sh(r#"eval "$(tagmq env)"; unset OMPI_MCA_osc; tagmq env"#);
    assert_eq!(again.passed(), user.sh("tagmq env").passed());
}

#[test]
fn info_explains_each_transport_and_setting() {
    let text = User::new()
        .sh("OMPI_MCA_mtl_tagmq_stats=on tagmq info --all")
        .passed();
    let line = |name: &str| {
        let mut lines = text.lines().filter_map(|line| line.trim().split_once(' '));
        lines
            .find(|(first, _)| *first == name)
            .expect(&text)
            .1
            .trim()
    };
    assert!(line("Open").contains("/mpirun; layout "), "{text}");
    for kind in Kind::ALL {
        let verdict = line(kind.name());
        let has_remedy = verdict.starts_with("not usable: ") && verdict.contains("; ");
        assert!(verdict.starts_with("usable: ") || has_remedy, "{text}");
    }
    for transport in ["shm", "ofi", "ucx"] {
        let is_usable = line(transport).starts_with("usable");
        assert_eq!(is_usable, libraries::is_installed(transport), "{text}");
    }
    for setting in TABLE.iter().filter(|setting| setting.name != "stats") {
        assert_eq!(line(setting.name), format!("= {}", setting.default));
    }
    assert_eq!(line("stats"), "= on (default: 0), from the environment");
}

#[test]
fn info_leads_with_what_a_job_would_get() {
    let user = User::new();
    let file = "mtl_tagmq_transports = shm  # checked\r\nmtl_tagmq_unexpected_limit = 0.25G\n";
    user.write(".openmpi/mca-params.conf", file);
    let script = r#"tagmq info; OMPI_MCA_mtl=tagmq tagmq info | grep Plain; eval "$(tagmq env)"
                    OMPI_MCA_mtl_tagmq_transports=auto tagmq info | grep -e Plain -e Between"#;
    let text = user.sh(script).passed();
    let row = |subject| {
        let rows = text
            .lines()
            .filter_map(|it| it.trim().strip_prefix(subject));
        Vec::from_iter(rows.filter_map(|it| it.trim().split([',', ';', '/']).next()))
    };
    assert_eq!(
        row("Plain mpirun"),
        ["does not use tagmq", "fails", "uses tagmq"]
    );
    let network = ["ofi", "ucx over sockets"]
        .into_iter()
        .find(|it| libraries::is_installed(&it[..3]));
    assert_eq!(
        row("Between hosts"),
        ["nothing", network.unwrap_or("nothing")]
    );
    assert_eq!(row("transports"), ["= shm (default: auto)"]);
    assert!(!text.contains("unexpected_limit"), "{text}");
}

#[test]
fn info_really_opens_a_transport() {
    if !libraries::is_installed("psm2") {
        return libraries::skip("libpsm2");
    }
    let rig = format!("{}/rigs/psm-env", crate::user::REPOSITORY);
    let text = User::new()
        .sh_inside(&[&rig, "psm2"], "tagmq info")
        .passed();
    assert!(text.contains("psm2    usable: "), "{text}");
}

#[test]
fn info_works_without_mpirun() {
    let text = User::new()
        .sh(&format!("PATH=/gone '{TAGMQ}' info"))
        .passed();
    assert!(text.contains("not usable: mpirun was not found"), "{text}");
}

/// With tagmq as the default, so that the other column must be kept off it.
#[test]
fn bench_compares_two_layers_on_one_core() {
    let script = r#"
        eval "$(tagmq env)"; unset OMPI_ALLOW_RUN_AS_ROOT
        core=$(taskset -cp $$ | grep -o '[0-9]*$')
        taskset -c "$core" tagmq bench --mca pml_base_verbose 10"#;
    let outcome = User::new().sh(script);
    let selected = |pml: &str| {
        outcome
            .stderr
            .matches(&format!("component {pml} selected"))
            .count()
    };
    assert_eq!([selected("cm"), selected("ob1")], [10, 8], "{outcome:#?}");

    let table = outcome.passed();
    assert!(
        table.contains("Route: shm, within") && table.contains("\nPASSED"),
        "{table}"
    );
    for measure in [
        "latency",
        "bandwidth",
        "matching",
        "exchange",
        "halo",
        "allreduce",
    ] {
        let row = table
            .lines()
            .find(|row| row.starts_with(measure))
            .expect(&table);
        let ranges = row
            .split('(')
            .skip(1)
            .filter_map(|it| it.split_once(')')?.0.split_once('-'));
        let is_range =
            |(low, high): (&str, &str)| low.parse::<u64>().unwrap() <= high.parse().unwrap();
        assert_eq!(Vec::from_iter(ranges.map(is_range)), [true; 2], "{table}");
    }
}
