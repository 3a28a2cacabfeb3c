#!/bin/sh
# Makes sure of the plugin on another host of a job, before Open MPI can load it there. The launcher
# puts the variables in front: `users` and `groups` are tests for find that match strangers.
# shellcheck disable=SC2086,SC2154

# Prints a part of the path that a stranger could change, by the rules of ownership.rs.
exposed() {
    path=$1
    set --
    while [ "$path" ]; do set -- "$path" "$@"; path=${path%/*}; done
    for links in -P -H; do
        find $links "$@" -maxdepth 0 \( ! -user "$(id -u)" $users -o \
            ! -type l ! -perm -1000 \( -perm -2 -o -perm -20 $groups \) \) || echo "$1"
    done | head -n 1
}

stop() { printf 'tagmq: the host %s %s\n' "$(uname -n)" "$1" >&2; exit 1; }

# A stranger's file could have the program's name, too.
if [ -x "$program" ] && [ -z "$(exposed "$program")" ]; then exec "$program" unpack "$folder"; fi

remedy="install tagmq there as $program, or set XDG_CACHE_HOME to a folder of yours that all hosts share"
[ -r "$folder/$file" ] || stop "cannot see the plugin in $folder; $remedy"
flaw=$(exposed "$folder/$file")
if [ -k "$folder" ]; then flaw=$folder; fi
[ -z "$flaw" ] || stop "must not load the plugin in $folder: others can change $flaw; $remedy"
[ "$(ls -A "$folder")" = "$file" ] || stop "must not load the plugin in $folder: it has other files; $remedy"
