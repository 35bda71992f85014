#!/bin/sh
# Usage: copy.sh ACTION JOB NAME…
# Makes each NAME in /to/JOB what it is in /from/JOB. A name is "." or starts with "./".
# After `begin`, which is for all jobs, `first` may run while the files are being written. `changed`
# then prints something if they were, and `again` copies that. No writer may run during `again`.
set -e
export LC_ALL=C
action=$1 job=$2 to=/to/$2 began=/dev/shm/began folders=/dev/shm/$2.folders
shift 2
cd "/from/$job"

exists() { [ -e "$1" ] || [ -h "$1" ]; }

# A file may go away while it is being read. Any other complaint is a failure.
leniently() {
    { said=$("$@" 2>&1 >&3) && return; } 3>&1
    if printf '%s\n' "$said" | grep -v -e 'No such file' -e 'was replaced' >&2; then exit 1; fi
}

replace() {
    if [ "$1" = . ]; then
        rm -rf "${to:?}"/* "$to"/.[!.]* "$to"/..?*
        leniently cp -a . "$to/"
    else
        (cd "$to" && rm -rf "$@")
        leniently cp -a --parents "$@" "$to/"
    fi
}

# A folder that has changed may have lost files, or be another one under the same name.
mend() {
    whole=/
    for folder; do
        case $folder in "$whole"/*) continue ;; esac
        if [ -h "$to/$folder" ] || [ ! -d "$to/$folder" ] ||
            ! grep -sqxF -e "$(stat -c '%i %n' "$folder")" "$folders"; then
            replace "$folder"
            whole=$folder
            continue
        fi
        for copy in "$to/$folder"/* "$to/$folder"/.[!.]* "$to/$folder"/..?*; do
            exists "$folder/${copy##*/}" || ! exists "$copy" || rm -rf "$copy"
        done
    done
}

case $action in
    begin)
        : >"$began"
        sleep 0.02 # the clock of files is coarse
        # A write through mmap changes a file's time only if its page has been written back.
        sync -f /from/* 2>/dev/null || sync
        ;;
    first)
        [ ! -e "$began" ] || leniently find "$@" -type d -exec stat -c '%i %n' {} + >>"$folders"
        replace "$@"
        ;;
    changed)
        for name; do
            shift
            if exists "$name"; then set -- "$@" "$name"; fi
            if exists "$name"; then exists "$to/$name"; else ! exists "$to/$name"; fi || echo "$name"
        done
        [ $# = 0 ] || find "$@" -cnewer "$began" 2>&1 | head -n 1
        ;;
    again)
        if ! find . -prune -cnewer "$began" >/dev/null 2>&1; then # BusyBox may lack that
            replace "$@"
            exit
        fi
        for name; do { exists "$name" && exists "$to/$name"; } || replace "$name"; done
        leniently find "$@" -type d -cnewer "$began" -exec sh "$0" mend "$job" {} +
        leniently find "$@" ! -type d -cnewer "$began" -exec sh "$0" replace "$job" {} +
        ;;
    mend) mend "$@" ;;
    replace) replace "$@" ;;
esac
