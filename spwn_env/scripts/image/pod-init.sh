#!/bin/sh
# Usage: pod-init.sh ROOT USER
# A pod's first container, which sees the session's volume at ROOT. It makes what the session's own
# container mounts from there: a folder that the kubelet made would be root's, and git refuses those.
# It gives our uid a name and a home, for which the image would otherwise need root.
set -eu
root=$1 wanted=$2 uid=$(id -u) gid=$(id -g)

refuse() {
    printf '%s\n' "$@" >/dev/termination-log
    exit 78
}

command -v git >/dev/null || refuse "The image has no git, which a pod needs." "Install it in the image."
mkdir -p "$root/ours" "$root/work"
cat /etc/passwd >"$root/users" || :

name=agent home='' shell=/bin/sh wanted_uid=''
while IFS=: read -r entry _ id _ _ entry_home entry_shell || [ -n "$entry" ]; do
    [ "$entry" != "$wanted" ] || wanted_uid=$id
    [ "$id" != "$uid" ] || name=$entry home=$entry_home shell=$entry_shell
done <"$root/users"
case $wanted:$wanted_uid in
    :* | *:"$uid") ;;
    *:) refuse "The image has no user $wanted." "Correct \`user\`, or take it out." ;;
    *) refuse "A pod's user goes by number, and $wanted is $wanted_uid." "Set user = \"$wanted_uid\"." ;;
esac

if [ ! -d "$home" ] || [ ! -w "$home" ]; then
    home=$root/ours/user
    [ -d "$home" ] || cp -R /etc/skel "$home" 2>/dev/null || mkdir -p "$home"
fi
case $shell in '' | */nologin | */false) shell=/bin/sh ;; esac
# The first entry of a uid names it.
{ printf '%s\n' "$name:x:$uid:$gid::$home:$shell" && grep -v "^$name:" "$root/users" || :; } >"$root/passwd"
cat /etc/group >"$root/group" || :
grep -q "^[^:]*:[^:]*:$gid:" "$root/group" || echo "$name:x:$gid:" >>"$root/group"
# shellcheck disable=SC2016
echo '[ -z "${SPWN_ENV_PATH-}" ] || PATH=$SPWN_ENV_PATH:$PATH' >"$root/profile"
