#!/bin/sh
# Run as the environment's user. Prints three sections of NAME=VALUE, each entry ending in a NUL:
# what the system is and has; the variables of a plain command; those of a login shell.
section='printf "\0spwn-env\0"'
variables='cat /proc/self/environ'

me=$(id -un)
while IFS=: read -r name _ _ _ _ _ shell; do
    [ "$name" != "$me" ] || break
done </etc/passwd
if [ ! -x "$shell" ] || [ "${shell##*/}" = sh ]; then
    shell=$(command -v bash || command -v zsh || echo /bin/sh)
fi
libc=none
for loader in /lib/ld-musl-* /lib*/ld-linux-*; do
    [ -e "$loader" ] || continue
    case $loader in *musl*) libc=musl ;; *) libc=glibc ;; esac
done
# Debian may have musl beside glibc; Alpine's gcompat only poses as glibc.
[ ! -e /etc/alpine-release ] || libc=musl

# An rc file may print anything, wait for good, or leave something running on its output.
login=${TMPDIR:-/tmp}/spwn-env-probe.$$
[ -w "${login%/*}" ] || login=/dev/shm/${login##*/} # as with --read-only
cd || :
: >"$login"
sleep 10 &
timer=$!
(
    # The image's PATH must keep its order, which /etc/profile would undo; see adopt-user.sh.
    SPWN_ENV_PATH=$PATH "$shell" -lic "$variables >$login" &
    trap 'kill -s KILL $!' TERM
    wait $!
    kill $timer
) </dev/null >/dev/null 2>&1 &
wait $timer && kill $!
path=$(tr '\0' '\n' <"$login" | grep '^PATH=')

eval "$section"
printf '%s\0' "shell=$shell" "machine=$(uname -m)" "libc=$libc"
policies=''
for folder in /etc/claude-code /etc/codex /etc/gemini-cli /etc/opencode; do
    [ ! -d $folder ] || policies="$policies $folder"
done
printf '%s\0' "policies=$policies"
for program in bash busybox claude codex curl gemini git mise opencode perl setpriv sudo \
    apt-get apk dnf microdnf yum; do
    found=$(PATH=${path#PATH=}:$PATH command -v $program) && printf '%s\0' "$program=$found"
done
eval "$section; $variables; $section"
cat "$login"
rm -f "$login"
