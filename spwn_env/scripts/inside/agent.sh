# shellcheck shell=sh disable=SC2154
# The end of the script that stands first on PATH under an agent's name; see programs.py.
# It runs the environment's own program of that name, or else the package that was brought in.
IFS=:
set -f
for spwn_folder in $PATH; do
    spwn_program=$spwn_folder/$spwn_name
    case $spwn_folder in */.spwn-env/bin) continue ;; esac
    if [ -f "$spwn_program" ] && [ -x "$spwn_program" ]; then exec "$spwn_program" "$@"; fi
done

if [ ! -f "$spwn_entry" ]; then
    echo "spwn-env: $spwn_name is not in this session." >&2
    echo "Install it on your machine and run \`spwn-env up --rebuild\`, or add it to the image." >&2
    exit 127
fi
[ -n "$spwn_oldest_node" ] || exec "$spwn_entry" "$@"
for spwn_program in "$spwn_node" node; do
    spwn_version=$("$spwn_program" --version 2>/dev/null) || continue
    spwn_version=${spwn_version#v}
    [ "${spwn_version%%.*}" -lt "$spwn_oldest_node" ] || exec "$spwn_program" "$spwn_entry" "$@"
done
echo "spwn-env: $spwn_name needs Node $spwn_oldest_node or later, and ours cannot run in this image." >&2
echo "Install Node in the image." >&2
exit 127
