//! Where the program puts its plugin.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rstest::rstest;

use crate::user::{PLUGIN, TAGMQ, User, folder_in, may_unshare};

fn assert_holds_only_the_plugin(folder: &Path) {
    let names = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    assert_eq!(Vec::from_iter(names), [PLUGIN]);
    let file = folder.join(PLUGIN);
    assert!(!file.is_symlink());
    let built = fs::read(Path::new(env!("OUT_DIR")).join(PLUGIN)).unwrap();
    assert!(
        fs::read(file).unwrap() == built,
        "the plugin differs from the one built"
    );
    for folder in folder.ancestors().take(2) {
        assert_eq!(fs::metadata(folder).unwrap().mode() & 0o777, 0o700);
    }
}

#[test]
fn many_jobs_may_start_at_once() {
    let user = User::new();
    let script = "umask 0; seq 24 | xargs -P 24 -I N tagmq env | grep component_path | sort -u";
    let lines = user.sh(script).sorted_lines();
    assert_eq!(lines.len(), 1, "{lines:?}");
    let folder = folder_in(&lines[0]);
    assert!(folder.starts_with(user.home().join(".cache")));
    assert_holds_only_the_plugin(&folder);
    assert_eq!(fs::read_dir(folder.parent().unwrap()).unwrap().count(), 1);
}

#[test]
fn a_good_copy_is_left_alone() {
    let user = User::new();
    let inode = || {
        fs::metadata(user.plugin_folder().join(PLUGIN))
            .unwrap()
            .ino()
    };
    assert_eq!(inode(), inode());
}

#[rstest]
#[case::cut_short("truncate -s 100 $P")]
#[case::altered("printf X | dd of=$P bs=1 seek=1 conv=notrunc")]
#[case::removed("rm $P")]
#[case::a_folder("rm $P; mkdir $P")]
#[case::a_link("mv $P ~/moved; ln -s ~/moved $P")]
#[case::in_company("touch mca_pml_other.so; ln -s /gone dangling")]
#[case::open_to_all("chmod 777 . ..")]
fn damage_is_repaired(#[case] damage: &str) {
    let user = User::new();
    let folder = user.plugin_folder();
    user.sh(&format!("P={PLUGIN}; cd '{}'; {damage}", folder.display()))
        .passed();
    assert_eq!(user.plugin_folder(), folder);
    assert_holds_only_the_plugin(&folder);
}

#[rstest]
#[case::a_file("touch cache")]
#[case::read_only("mkdir cache; mount -t tmpfs -o ro none cache")]
#[case::noexec("mkdir cache; mount -t tmpfs -o noexec none cache")]
#[case::full("mkdir cache; mount -t tmpfs -o size=4k none cache")]
#[case::another_users("mkdir -p cache/tagmq-0; chown 1 cache/tagmq-0")]
#[case::a_link("mkdir cache elsewhere; ln -s ../elsewhere cache/tagmq-0")]
#[case::in_another_users("mkdir cache; chown 1 cache")]
#[case::open_to_all("mkdir -m 777 cache")]
#[case::open_to_a_group("mkdir -m 775 cache; chgrp 1 cache")]
#[case::behind_another_users_link("mkdir own; ln -s own cache; chown -h 1 cache")]
#[case::linked_into_an_open_folder("mkdir -m 777 open; mkdir open/own; ln -s open/own cache")]
#[case::with_a_colon("XDG_CACHE_HOME=$HOME/a:b")]
#[case::relative("XDG_CACHE_HOME=cache")]
fn an_unfit_place_is_passed_over(#[case] spoil: &str) {
    if !may_unshare() {
        return;
    }
    let user = User::new();
    let script = format!(r#"export XDG_CACHE_HOME="$HOME/cache"; {spoil}; tagmq env"#);
    let folder = folder_in(&user.sh_inside(&["unshare", "--mount"], &script).passed());
    assert!(folder.starts_with(user.home().join(".cache")), "{folder:?}");
    assert_holds_only_the_plugin(&folder);
}

/// Runs `script` with empty scratch folders, of which /tmp and /var/tmp have `options`.
fn with_scratch(options: &str, script: &str) -> crate::user::Outcome {
    let script = format!(
        "mount -t tmpfs -o mode=755 none /run; cp '{TAGMQ}' /run; cd /; unset TMPDIR
         for place in /tmp /var/tmp /dev/shm; do mount -t tmpfs -o {options} none $place; done
         {script}"
    );
    User::new().sh_inside(&["unshare", "--mount"], &script)
}

#[rstest]
#[case::unset("unset HOME")]
#[case::missing("HOME=/run/gone")]
#[case::another_users("HOME=/run/theirs; mkdir $HOME; chown 1 $HOME")]
fn a_user_without_a_home_gets_a_place_in_tmp(#[case] homeless: &str) {
    if may_unshare() {
        let script = format!(
            "{homeless}; /run/tagmq run -n 1 env | grep component_path
             test -s /tmp/tagmq-0/*/{PLUGIN}"
        );
        let folder = folder_in(&with_scratch("rw", &script).passed());
        assert!(folder.starts_with("/tmp/tagmq-0"), "{folder:?}");
    }
}

/// On another host, anybody could have made that folder first.
#[rstest]
#[case("/run/tagmq env")]
#[case("PBS_JOBID=1 /run/tagmq run hostname")]
#[case("/run/tagmq run --launch-agent orted hostname")]
#[case("/run/tagmq srun --multi-prog programs")]
fn tmp_is_refused_where_other_hosts_cannot_be_checked(#[case] command: &str) {
    if may_unshare() {
        let outcome = with_scratch("rw", &format!("unset HOME; {command}"));
        outcome.refused(&["/tmp can be written by all", "set XDG_CACHE_HOME"]);
    }
}

#[test]
fn with_no_place_at_all_the_remedy_is_given() {
    if may_unshare() {
        let outcome = with_scratch("noexec", "unset HOME; /run/tagmq run hostname");
        outcome.refused(&["/tmp/tagmq-0: mounted noexec", "set XDG_CACHE_HOME"]);
    }
}

#[test]
fn an_installed_copy_is_used_while_it_is_the_same() {
    let user = User::new();
    let install =
        format!("mkdir -p bin lib/tagmq; cp '{TAGMQ}' bin; tagmq print-plugin >lib/tagmq/{PLUGIN}");
    let folder = folder_in(&user.sh(&format!("{install}; bin/tagmq env")).passed());
    assert_eq!(folder, user.home().join("lib/tagmq"));
    assert!(!user.home().join(".cache").exists());

    let outdate = format!("echo >>lib/tagmq/{PLUGIN}; bin/tagmq env");
    assert_holds_only_the_plugin(&folder_in(&user.sh(&outdate).passed()));
}

/// Installs under `site/`, changes something there, and asks which folder would be used.
fn installed_and(change: &str) -> crate::user::Outcome {
    User::new().sh(&format!(
        "mkdir -p site/bin site/lib/tagmq; cd site; cp '{TAGMQ}' bin
         tagmq print-plugin >lib/tagmq/{PLUGIN}; {change}; bin/tagmq env"
    ))
}

#[rstest]
#[case::a_sites_own("chown -R 1:1 .")]
#[case::shared_by_its_keepers("chown -R 1:1 .; chmod -R g+w .")]
#[case::roots_in_a_sites_folder("chown 1 . lib")]
#[case::behind_a_link("mv lib lib64; ln -s lib64 lib")]
fn whoever_can_replace_the_program_may_own_the_plugin(#[case] change: &str) {
    if may_unshare() {
        let folder = folder_in(&installed_and(change).passed());
        assert!(folder.ends_with("site/lib/tagmq"), "{folder:?}");
    }
}

#[rstest]
#[case("chmod 1777 .; chown -R 1 lib", "site/lib belongs to user 1")]
#[case("chown 1 lib/tagmq/*", ".so belongs to user 1")]
#[case("chmod 666 lib/tagmq/*", ".so can be written by all")]
#[case("chmod 1777 lib/tagmq", "lib/tagmq can be written by all")]
#[case("chgrp 1 lib; chmod g+w lib", "lib can be written by group 1")]
#[case("touch lib/tagmq/mca_coll_x.so", "mca_coll_x.so is no part of tagmq")]
fn an_installed_copy_that_others_could_change_stops_the_job(
    #[case] change: &str,
    #[case] cause: &str,
) {
    if may_unshare() {
        installed_and(change).refused(&["must not be loaded", cause, "chown"]);
    }
}

#[test]
fn old_copies_go_unless_they_are_recent_or_in_use() {
    let user = User::new();
    let folder = user.plugin_folder();
    let script = format!(
        r#"cd '{}/..'
           for days in 1 2 3 4 50 60; do
               mkdir $days; touch $days/{PLUGIN}; touch -d "$days days ago" $days
           done
           flock --shared 50/{PLUGIN} tagmq env >/dev/null; ls -d ? ??"#,
        folder.display()
    );
    assert_eq!(user.sh(&script).sorted_lines(), ["1", "2", "50"]);
    assert_holds_only_the_plugin(&folder);
}

#[test]
fn a_running_job_holds_its_copy() {
    let user = User::new();
    let file = user.plugin_folder().join(PLUGIN);
    let probe = format!("flock --nonblock '{}' echo free", file.display());
    user.write("probe", &format!("{probe} || echo held"));
    let seen = user.sh("tagmq run -n 1 sh probe; sh probe").passed();
    assert_eq!(seen, "held\nfree\n");
}
