# shellcheck shell=sh disable=SC2016
# relay.pl for an image with no perl. $0 names its processes, $1 is busybox, and the rest are
# PORT:HOST:PORT.
busybox=$1
shift
reach='exec 2>/dev/null
[ "$2" = localhost ] || exec "$1" nc "$2" "$3"
"$1" nc 127.0.0.1 "$3" || exec "$1" nc ::1 "$3"'

for route; do
    route=${route#local}
    to=${route#*:}
    "$busybox" nc -ll -p "${route%%:*}" -e /bin/sh -c "$reach" "$0" "$busybox" "${to%:*}" "${to#*:}" \
        </dev/null >/dev/null 2>&1 &
done
sleep 0.1
kill -0 $! 2>/dev/null || {
    echo "this image's busybox cannot relay ports; install perl in it" >&2
    exit 1
}
