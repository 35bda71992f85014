#!/bin/sh
# Usage: setup-git.sh before|watch|save|replay GIT_FOLDER WORKTREE
# Carries what setup did to git into the sessions that skip it: new settings, and hooks. It runs
# inside, because the host must run no git in a folder that a session has written.
# The notes are in the container, and so in its snapshot: `settings`, and the changed files of the
# git folder and the worktree in git/ and work/. `save` adds to them, and lists them.
# `before` precedes a cached setup, and `watch` any other step.
set -e
common=$2 worktree=$3 notes=/var/tmp/.spwn-env-setup-git
[ ! -d "$worktree/.git" ] || common=$worktree/.git # a copy has a git folder of its own
[ -w /var/tmp ] || notes=${notes#/var} # /tmp is the second choice, as it is often a mount
command -v git >/dev/null || exit 0

changed_files() {
    [ -d "$1" ] || return 0
    find "$1" ! -type d -cnewer "$notes/before" 2>/dev/null ||
        find "$1" ! -type d -newer "$notes/before" # BusyBox
}

is_tracked() { git -C "$worktree" ls-files --error-unmatch -- ":(literal)$1" >/dev/null 2>&1; }

# copy_files FROM TO: the files whose names are on standard input.
copy_files() {
    while IFS= read -r name; do
        if [ "$1" = "$worktree" ] || [ "$2" = "$worktree" ] && is_tracked "$name"; then continue; fi
        mkdir -p "$2/${name%/*}"
        rm -f "$2/$name"
        cp -pP "$1/$name" "$2/$name"
    done
}

# The git folder outlives a rebuild. Take back what the last setup set, to see this one set it.
before() {
    if [ -f "$common/setup-settings" ]; then
        while IFS='=' read -r key value; do
            git config --file "$common/config" --fixed-value --unset-all -- "$key" "$value" || :
        done <"$common/setup-settings"
    fi
}

# A step that failed or was killed has left its starting point, which holds for the next try.
watch() {
    mkdir -p "$notes"
    [ -f "$notes/before" ] || cat "$common/config" >"$notes/before"
}

# Only in a session's own git folder, which has this mark.
remember() {
    [ -f "$notes/settings" ] && [ -e "$common/spwn-env" ] || return 0
    cat "$notes/settings" >>"$common/setup-settings"
    sort -u -o "$common/setup-settings" "$common/setup-settings"
}

save() {
    git config --file "$notes/before" --list >"$notes/listed"
    # What an earlier container's setup set is not new, and yet it is setup's.
    [ ! -s "$common/setup-settings" ] ||
        git config --file "$notes/before" --list | grep -vxFf "$common/setup-settings" >"$notes/listed"
    git config --file "$common/config" --list | grep -vxFf "$notes/listed" >>"$notes/settings" || :
    (cd "$common" && changed_files hooks && changed_files info) | copy_files "$common" "$notes/git"
    hooks=$(git config --file "$common/config" core.hooksPath) || return 0
    case $hooks in '' | . | /* | '~'* | *..*) return 0 ;; esac
    (cd "$worktree" && changed_files "./$hooks") | copy_files "$worktree" "$notes/work"
    # This session may have had the setting from the host, and the next may not.
    [ ! -d "$notes/work" ] || printf 'core.hookspath=%s\n' "$hooks" >>"$notes/settings"
}

replay() {
    [ ! -f "$notes/settings" ] || while IFS='=' read -r key value; do
        git config --file "$common/config" --list | grep -qxF "$key=$value" && continue
        case $key in
            include.path | includeif.*.path | remote.*.fetch | remote.*.push) how=--add ;;
            *) how=--replace-all ;;
        esac
        git config --file "$common/config" "$how" -- "$key" "$value"
    done <"$notes/settings"
    remember
    [ ! -d "$notes/git" ] || (cd "$notes/git" && find . ! -type d) | copy_files "$notes/git" "$common"
    [ ! -d "$notes/work" ] || (cd "$notes/work" && find . ! -type d) | copy_files "$notes/work" "$worktree"
}

case $1 in
    before) before && watch ;;
    watch) watch ;;
    save)
        save
        remember
        rm -f "$notes/before" "$notes/listed"
        [ -s "$notes/settings" ] || rm -f "$notes/settings"
        cd "$notes" && find . ! -type d
        ;;
    replay) replay ;;
esac
