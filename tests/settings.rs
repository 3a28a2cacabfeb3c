//! Settings as people type them, and as the manual describes them.

use rstest::rstest;
use tagmq::internals::settings::{TABLE, value_in_file};
use tagmq::{SettingError, Settings};

/// Everything that a setting changes, since the fields are private.
fn after(name: &str, value: &str) -> String {
    let mut settings = Settings::default();
    settings.set(name, value).unwrap();
    format!("{settings:?}")
}

#[rstest]
#[case("transports", "Only([Shm, Ucx])", &["shm,ucx", "SHM, UCX", " shm ucx ", "shm,ucx,", "shm,,ucx,shm"])]
#[case("transports", "AutoExcept([])", &["auto", "Auto", "auto,"])]
#[case("transports", "AutoExcept([Ucx, Psm])", &["^ucx,psm", "^ UCX psm,"])]
#[case("ofi_provider", "Some(\"tcp\")", &["tcp", "TCP", " tcp,", "tcp;ofi_rxm", "tcp;ofi_rxd"])]
#[case("psm_unit", "Some(0)", &["0", " 0 "])]
#[case("psm_port", "Some(2)", &["2", "02"])]
#[case("unexpected_limit", "1048576", &["1048576", "1024k", "1M", "1m", "1 M", "1MB", "1 MiB", "1M,"])]
#[case("unexpected_limit", "6442450944", &["6G", "6gb", "6144M"])]
#[case("unexpected_limit", "1536", &["1.5K", "1536B"])]
#[case("unexpected_limit", "512", &["0.5k", ".5K", "512.", "512.0 b"])]
#[case("unexpected_limit", "1000000", &["1e6", "1_000_000"])]
#[case("unexpected_limit", "0", &["0", "0K"])]
#[case("single_copy", "Some(true)", &["on", "ON", "1", "yes", "True", "Enabled"])]
#[case("single_copy", "Some(false)", &["off", "0", "No", "false", "disabled"])]
#[case("single_copy", "None", &["auto", "AUTO"])]
#[case("connect_timeout", "90s", &["90", "90s", "90 S", "90.0", "90.", "1.5m", "90000 ms"])]
#[case("close_timeout", "Some(500ms)", &["0.5", ".5", "0.5s", "500ms", "500MS"])]
#[case("close_timeout", "None", &["auto", "Auto"])]
#[case("close_timeout", "Some(0ns)", &["0", "0s", "0.0"])]
#[case("stall_report", "10s", &["10", "\t10\n"])]
#[case("progress_thread", "true", &["1", "on", "Yes"])]
#[case("unexpected_limit", "2048", &["2K  # checked", "\"2K\"", "'2k'\t# quoted"])]
#[case("report", "Some(\"Runs/Job#1.html\")", &["Runs/Job#1.html"])]
#[case("report", "Some(\"run #3.html\")", &["run #3.html"])]
#[case("report", "Some(\"'a',\")", &["'a',"])]
#[case("report", "None", &["none", "None", "0", "off"])]
#[case("stats", "true", &["1", "TRUE"])]
#[case("verbose", "1", &["1", "on", "true"])]
#[case("verbose", "100", &["100"])]
fn spellings_agree(#[case] name: &str, #[case] parsed: &str, #[case] spellings: &[&str]) {
    for spelling in spellings {
        let settings = after(name, spelling).replace(" }", ",");
        assert!(
            settings.contains(&format!(" {name}: {parsed},")),
            "{spelling:?} gave {settings}"
        );
    }
}

#[rstest]
#[case("transports", &["tcp", "shm;ucx", "^", "^tcp", "shm,^ucx", "^shm,psm2,psm,ofi,ucx", "auto,shm", "vader"])]
#[case("ofi_provider", &[";ofi_rxm", "tcp;udp", "tcp,udp", "^psm"])]
#[case("psm_unit", &["-1", "first", "1.5", "99999999999"])]
#[case("psm_port", &["0", "one"])]
#[case("unexpected_limit", &["M", "-1", "1X", "1,000", "inf", "nan", "1.2.3", "99999999999G", "1é"])]
#[case("single_copy", &["2", "cma"])]
#[case("connect_timeout", &["0", "-3", "never"])]
#[case("close_timeout", &["s", "-1", "5x", "1m30", "0,5", "inf", "99999999999999999999"])]
#[case("report", &["1", "On"])]
#[case("stats", &["2", "auto"])]
#[case("verbose", &["-1", "debug"])]
fn nonsense_is_refused_and_changes_nothing(#[case] name: &str, #[case] values: &[&str]) {
    let accepts = TABLE.iter().find(|row| row.name == name).unwrap().accepts;
    for value in values {
        let mut settings = Settings::default();
        let message = settings.set(name, value).expect_err(value).to_string();
        let parts = [name, &format!("{value:?}"), accepts];
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
        assert_eq!(
            format!("{settings:?}"),
            format!("{:?}", Settings::default())
        );
    }
}

#[rstest]
#[case("Job#1.html", &["Job#1.html", "Job#1.html\t# ours", " \"Job#1.html\" # ours", "Job#1.html\r"])]
#[case("run #3.html", &["\"run #3.html\"", "'run #3.html' # it's ours", "\"run #3.html\"\r"])]
#[case("it's.html", &["it's.html", "\"it's.html\"", "it's.html # 'ours'"])]
#[case("", &["", "# none yet", "\"\""])]
fn a_file_has_quotes_and_comments(#[case] meant: &str, #[case] spellings: &[&str]) {
    for spelling in spellings {
        assert_eq!(value_in_file(spelling), meant, "{spelling:?}");
    }
}

#[rstest]
fn an_empty_value_restores_the_default(#[values("", " ", ",")] empty: &str) {
    let mut settings = Settings::default();
    for (name, value) in [
        ("transports", "ucx"),
        ("connect_timeout", "1"),
        ("stats", "1"),
    ] {
        settings.set(name, value).unwrap();
    }
    for row in &TABLE {
        settings.set(row.name, empty).unwrap();
    }
    assert_eq!(
        format!("{settings:?}"),
        format!("{:?}", Settings::default())
    );
}

#[test]
fn a_name_may_be_in_any_case_but_must_exist() {
    assert_eq!(after(" Stats ", "1"), after("stats", "1"));
    let error = Settings::default().set("stat", "1").unwrap_err();
    assert!(matches!(error, SettingError::Unknown { .. }));
    assert!(TABLE.iter().all(|row| error.to_string().contains(row.name)));
}

#[test]
fn the_manual_has_the_table_of_settings() {
    let page = include_str!("../docs/settings.md").replace('`', "");
    let rows = page
        .lines()
        .skip_while(|line| !line.starts_with("| Name |"));
    let rows = Vec::from_iter(rows.skip(2).take_while(|line| line.starts_with('|')));
    let expected = TABLE.each_ref().map(|row| {
        format!(
            "| {} | {} | {} | {} |",
            row.name, row.default, row.accepts, row.meaning
        )
    });
    assert_eq!(
        rows,
        expected,
        "docs/settings.md should have:\n{}",
        expected.join("\n")
    );
}
