# shellcheck shell=bash
# Sets up each file of parts/, side by side. A part may define:
#   packages="…"  Debian packages for this machine
#   needs="…"     parts that must have started before its own `start`
#   inputs="…"    files of the checkout (globs) whose change makes it prepare and start again
#   optional=yes  only when named, as in LAB_PARTS="all bench"
#   prepare()     downloads, kept in $PART; needs no engine
#   start()       images, servers and variables; must be safe to repeat
#   stop()        what is left to undo once its servers have ended

load_part() {
  packages='' needs='' inputs='' optional=''
  # shellcheck disable=SC2317,SC2329 # the defaults
  {
    prepare() { :; }
    start() { :; }
    stop() { :; }
  }
  PART=$LAB/parts/$1 RUN=$LAB/run/$1
  # shellcheck source=/dev/null
  . "$LAB_SOURCE/parts/$1.sh"
}

part_names() {
  local file
  for file in "$LAB_SOURCE"/parts/*.sh; do basename "$file" .sh; done
}

usual_parts() {
  local name
  for name in $(part_names); do
    (load_part "$name" && if [ -z "$optional" ]; then echo "$name"; fi)
  done
}

chosen_parts() {
  local name
  for name in "${@:-all}"; do
    if [ "$name" = all ]; then usual_parts; else echo "$name"; fi
  done
}

# Of the part that is loaded.
part_version() {
  # shellcheck disable=SC2086 # globs
  cd "$CHECKOUT" && cat "$LAB_SOURCE/parts/$1.sh" $inputs | checksum
}

# Whether start_parts would have nothing to do. Unlike that, it takes no locks, and looks at a part
# once however many others need it.
parts_are_ready() {
  local name names
  names=" $(chosen_parts "$@" | tr '\n' ' ')"
  for name in $names; do is_ready "$name" "$names" || return 1; done
}

is_ready() (
  load_part "$1"
  started=$RUN/started.$(part_version "$1")
  [ -e "$started" ] && [ ! -e "$RUN/problem" ] || return 1
  for server in "$RUN"/*.server; do
    [ ! -e "$server" ] || is_alive "$server" || return 1
  done
  for need in $needs; do
    [ ! "$LAB/run/$need/renewed" -nt "$started" ] || return 1
    [[ $2 == *" $need "* ]] || is_ready "$need" "$2" || return 1
  done
)

# One apt-get run for all is several times quicker. If it fails, each part tries for itself.
install_packages() {
  local name
  # shellcheck disable=SC2046 # a list of names
  (apt_install git rsync python3-venv $(for name in $(chosen_parts "$@"); do
    (load_part "$name" && echo "$packages")
  done)) || true
}

start_parts() {
  local name job jobs=() status=0
  exclusively user make_test_user
  lab_is_running || stop_parts # forget what a kill or a reboot left
  for name in $(chosen_parts "$@"); do
    exclusively "part-$name" ensure_part "$name" &
    jobs+=($!)
    has flock || wait $! || status=1
  done
  for job in "${jobs[@]}"; do wait "$job" || status=1; done
  return "$status"
}

# Leaves either $RUN/started.<version> or $RUN/problem.
ensure_part() {
  local name=$1 version began=$SECONDS status is_new=yes
  load_part "$name"
  version=$(part_version "$name")
  [ ! -e "$RUN/started.$version" ] || is_new=''
  mkdir -p "$PART" "$RUN"
  [ ! -e "$RUN/tried.$$" ] || return 0
  rm -f "$RUN"/tried.*

  set_up_part "$name" "$version" >>"$LAB/logs/$name.log" 2>&1 &
  if wait $!; then
    rm -f "$RUN/problem"
    [ -z "$is_new" ] || [ $((SECONDS - began)) -lt 3 ] || say "$name is ready ($((SECONDS - began)) s)"
    return 0
  else
    status=$?
  fi
  touch "$RUN/tried.$$"
  if [ "$status" = "$UNAVAILABLE" ]; then
    tail -n 1 "$LAB/logs/$name.log" >"$RUN/problem"
    say "no $name: $(cat "$RUN/problem")"
  else
    echo "it failed; see $LAB/logs/$name.log" >"$RUN/problem"
    say "$name failed:"$'\n'"$(tail -n 15 "$LAB/logs/$name.log")"
    return 1
  fi
}

# Runs as a background job: in a condition, bash would switch `set -e` off for the whole part.
set_up_part() {
  local name=$1 started=$RUN/started.$2 prepared=$PART/prepared.$2 need server stale=''
  # shellcheck disable=SC2086 # a list of names
  [ -z "$packages" ] || [ -e "$started" ] || apt_install $packages
  if [ ! -e "$prepared" ]; then
    prepare
    touch "$prepared"
  fi
  for need in $needs; do
    exclusively "part-$need" ensure_part "$need" &
    wait $! || true
    [ ! -e "$LAB/run/$need/problem" ] || unavailable "$need: $(cat "$LAB/run/$need/problem")"
    [ ! "$LAB/run/$need/renewed" -nt "$started" ] || stale=yes
  done
  for server in "$RUN"/*.server; do
    if [ -e "$server" ] && ! is_alive "$server"; then rm "$server" && stale=yes; fi
  done
  if [ -e "$started" ] && [ -z "$stale" ]; then return; fi
  [ -z "$stale" ] || rm -f "$RUN"/started.*
  load_published
  start
  [ -z "$stale" ] || touch "$RUN/renewed"
  touch "$started"
}

load_published() {
  local file
  for file in "$LAB"/run/*/env; do
    # shellcheck source=/dev/null
    [ ! -e "$file" ] || . "$file"
  done
}

lab_is_running() {
  local server
  for server in "$LAB"/run/*/*.server; do
    if is_alive "$server"; then return 0; fi
  done
  return 1
}

# In a subshell, so that `wait` means its own jobs alone.
stop_parts() (
  for server in "$LAB"/run/*/*.server; do end_server "$server" & done
  wait
  for name in $(part_names); do
    if [ -d "$LAB/run/$name" ]; then (load_published && load_part "$name" && stop) || true; fi
  done
  rm -rf "${LAB:?}"/run/*
)
