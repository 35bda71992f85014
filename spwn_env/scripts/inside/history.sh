#!/bin/sh
# One repository, as functions for workspaces/git/repository.py. They run at both ends, in the
# repository's worktree, with $gitdir set. Paths stay quoted as git prints them.
# shellcheck disable=SC2154

in_repo() {
  git --git-dir="$gitdir" -c core.hooksPath=/dev/null -c core.fsmonitor= -c core.quotePath=true \
    -c core.protectHFS=true -c core.splitIndex=false "$@"
}

# At the session's end of a sync, $compression is set. A large file is read a piece at a time.
in_repo_packing() {
  in_repo -c core.packedGitWindowSize=8m -c core.packedGitLimit=32m \
    ${compression:+-c "pack.compression=$compression" -c core.bigFileThreshold=1m} "$@"
}

# Prints all that is carried: HEAD, the refs, what is staged, and a merge that is under way.
look() {
  [ -e "$gitdir" ] && own=$(in_repo rev-parse --git-dir 2>/dev/null) || return 0
  unlock_for_the_dead
  echo "head $(in_repo symbolic-ref -q HEAD || echo HEAD)"
  case $own in */worktrees/*) common=$own/../.. ;; *) common=$own ;; esac
  [ ! -f "$own/spwn-env" ] && [ ! -f "$common/spwn-env" ] || echo ours
  if tip=$(in_repo rev-parse -q --verify HEAD); then echo "tip $tip"; fi
  # The pipe lets git read the index and the refs at the same time.
  look_at_index | { look_at_refs; cat; }
  for name in "$own"/rebase-*/head-name; do
    [ ! -f "$name" ] || sed -n 's|^refs/heads/|rebasing &|p' "$name"
  done
  for name in MERGE_HEAD MERGE_MODE MERGE_MSG SQUASH_MSG CHERRY_PICK_HEAD REVERT_HEAD; do
    [ -f "$own/$name" ] || continue
    echo "file $name $(in_repo hash-object -w --no-filters "$own/$name")"
    case $name in *_HEAD) sed 's/^/merging /' "$own/$name" ;; esac
  done
}

look_at_refs() {
  refs=$(in_repo for-each-ref --format='ref %(objectname) %(refname) %(symref) %(worktreepath)' \
    refs/heads refs/tags refs/remotes refs/stash refs/left)
  printf '%s\n' "$refs"
  case $refs in *' refs/stash '*)
    in_repo rev-list -g refs/stash | sed 's|^\(.\{8\}\).*|ref & refs/stash-\1  |' ;;
  esac
}

look_at_index() {
  staged=$(in_repo diff-index --cached --no-renames --ita-invisible-in-index \
    --ignore-submodules=dirty "${tip:-$(in_repo hash-object -t tree /dev/null)}" --)
  printf '%s\n' "$staged"
  case $staged in *' U	'*) in_repo ls-files --unmerged | sed 's/^/stage /' ;; esac
}

# After `look`: what else the repository has, each on a line that starts with +.
look_around() {
  [ -n "${own-}" ] || return 0
  [ ! -d "$common/lfs/objects" ] || echo +lfs
  if { read -r borrowed <"$common/objects/info/alternates"; } 2>/dev/null; then
    [ ! -d "${borrowed%/*}/lfs" ] || echo +borrows-lfs
  fi
  [ ! -f "$own/info/sparse-checkout" ] || ! is_sparse ||
    echo "+sparse $(in_repo hash-object --no-filters "$own/info/sparse-checkout")"
  [ -f .gitmodules ] || return 0
  in_repo config --no-includes --file .gitmodules --get-regexp '^submodule\..*\.path$' 2>/dev/null |
    while IFS= read -r row; do [ ! -e "${row#*.path }/.git" ] || printf '%s\n' "+$row"; done
}

# look_again SUM VERSION [STORE]: prints the version that STORE's watcher gives the repository, a
# checksum, and what `look` prints unless it has that one. Refs can be many.
look_again() {
  git_version=''
  for other in "$gitdir"/spwn-env-*.owner; do # its death raises no event
    [ -z "${3-}" ] || [ -e "$other" ] || ask_watcher "$3" git || :
  done
  echo "$git_version"
  [ "${git_version:-none}" != "$2" ] || { echo "$1" && return; }
  seen=$(own='' && look && look_around)
  sum=$(printf %s "$seen" | in_repo hash-object --stdin 2>/dev/null) || sum=none
  echo "$sum"
  [ "$sum" = "$1" ] || printf '%s\n' "$seen"
}

# lacks <IDS: prints those that are not here.
lacks() {
  GIT_NO_LAZY_FETCH=1 in_repo cat-file --batch-check='%(objectname)' | sed -n 's/ missing$//p'
}

# checked_out: prints the names to which HEAD has been switched, in any worktree.
checked_out() {
  common=$(in_repo rev-parse --git-common-dir)
  cat "$common/logs/HEAD" "$common"/worktrees/*/logs/HEAD 2>/dev/null |
    LC_ALL=C sed -n -e 's|.*	checkout: moving from .* to |refs/heads/|p' \
      -e 's|.*	rebase.*: returning to ||p'
}

# started PID: prints when a living process began. A restarted container uses the same ids again.
started() {
  [ -d /proc/self ] || { TZ=UTC LC_ALL=C ps -o lstart= -p "$1" | tr -d ' '; return; }
  { read -r stat <"/proc/$1/stat"; } 2>/dev/null || return 0
  # shellcheck disable=SC2086
  set -- ${stat##*) }
  [ "$1" = Z ] || echo "${20}"
}

# Starts this process's journal, the files $journal.*: who it is, the ref locks that its git is
# taking, and its copy of the index. So after a SIGKILL our locks can be told from anyone else's.
open_journal() {
  own=$(in_repo rev-parse --absolute-git-dir) pid=$(exec /bin/sh -c 'echo $PPID')
  journal=$own/spwn-env-$pid owner="spwn-env $pid $(started "$pid")"
  unlock_for_the_dead
  trap 'unlock "$journal" "$owner"' EXIT
  trap 'exit 1' INT TERM PIPE
  echo "$owner" >"$journal.owner"
}

# locking 'NAME…' ARGUMENT…: runs a git command that locks these refs or files.
locking() {
  case $own in */worktrees/*) common=$own/../.. ;; *) common=$own ;; esac
  for name in $1; do
    case $name in HEAD) lock=$own/HEAD.lock ;; *) lock=$common/$name.lock ;; esac
    [ -e "$lock" ] || printf '%s\n' "$lock"
  done >"$journal.locks"
  shift
  in_repo "$@" && code=0 || code=$?
  [ "$code" = 137 ] || : >"$journal.locks" # after anything but SIGKILL, git has removed them
  return "$code"
}

# unlock JOURNAL OWNER: removes its locks, and leaves the index that belongs with HEAD: the new one
# if it has moved HEAD, and otherwise the old one.
unlock() {
  [ ! -s "$1.locks" ] || tr '\n' '\0' <"$1.locks" | xargs -0 rm -f
  { read -r holder <"$own/index.lock"; } 2>/dev/null || holder=''
  if [ "$holder" = "$2" ]; then
    ready=$1.index-$(in_repo rev-parse -q --verify HEAD || :)
    [ ! -e "$ready" ] || mv -f "$ready" "$own/index"
    rm -f "$own/index.lock"
  fi
  for early in "$1".ahead-of-*; do
    [ -e "$early" ] && [ "${early##*-}" = "$(in_repo rev-parse -q --verify HEAD)" ] || continue
    ! cmp -s "$early" "$own/index" || swap_index "$early" "$1.before" "$2" || :
  done
  rm -f "$1".*
}

unlock_for_the_dead() {
  for other in "$own"/spwn-env-*.owner; do
    { read -r named <"$other"; } 2>/dev/null || continue
    other=${other%.owner}
    [ "$named" = "spwn-env ${other##*-} $(started "${other##*-}")" ] || unlock "$other" "$named"
  done
}

# A turn's `git add -A` fails if it meets index.lock. So we take none in a worktree that has the
# guard (workspaces/git/guard.py), where a turn waits for us.
is_guarded() { [ -d "$own/spwn-env-guard" ]; }

# The lock of a turn that is waiting for us does not count.
is_index_free() {
  [ ! -e "$own/index.lock" ] ||
    { read -r turn <"$own/spwn-env-guard/turn" && kill -0 "$turn"; } 2>/dev/null
}

# lock_index OWNER
lock_index() {
  for _ in 1 2 3 4 5 6 7 8 9 10; do
    if is_guarded; then is_index_free; else (set -C && echo "$1" >"$own/index.lock") 2>/dev/null; fi &&
      return 0
    sleep 0.05
  done
  echo "$own/index.lock is held" >&2 && return 1
}

# swap_index OLD NEW OWNER: replaces the index if it is still OLD, and locks it only for that.
swap_index() {
  lock_index "$3" || return 1
  cmp -s "$1" "$own/index" && mv -f "$2" "$own/index" && code=0 || code=1
  rm -f "$own/index.lock"
  [ "$code" = 0 ] || { echo "$own/index was changed by another git" >&2 && return 1; }
}

# hold_index [BYTES [COMMIT] <INPUT]: takes git's own lock, and works on a copy of the index. So no
# `git commit` meets an index and a HEAD that do not belong together, which would revert what came
# between. The input is read first, so that a link which is slow or cut holds no lock.
# COMMIT says that HEAD's branch is only to move on from there, as after a turn. An agent may be
# running git then, so we take no lock yet; see finish_index.
# shellcheck disable=SC2120
hold_index() {
  open_journal
  if [ $# != 0 ]; then
    cat >"$journal.input"
    [ "$(wc -c <"$journal.input")" -eq "$1" ]
    exec <"$journal.input"
  fi
  moves_from=''
  is_guarded || [ ! -e "$own/index" ] || moves_from=${2-}
  [ -n "$moves_from" ] || lock_index "$owner"
  export GIT_INDEX_FILE="$journal.index"
  [ -e "$own/index" ] || return 0
  cp -p "$own/index" "$GIT_INDEX_FILE"
  if is_guarded || [ -n "$moves_from" ]; then cp -p "$GIT_INDEX_FILE" "$journal.before"; fi
}

# expect_head BRANCH COMMIT: fails if HEAD has moved since the look.
expect_head() {
  [ "$(in_repo rev-parse -q --verify HEAD)" = "$2" ] &&
    [ "$(in_repo symbolic-ref -q HEAD || echo HEAD)" = "$1" ]
}

# finish_index COMMIT: the copy becomes the index when the script ends, if HEAD is then there.
# With no lock it does so at once, and git refuses a commit whose HEAD then moves under it.
finish_index() {
  [ -e "$GIT_INDEX_FILE" ] || return 0
  if [ -n "$moves_from" ]; then
    cp "$GIT_INDEX_FILE" "$journal.ahead-of-$moves_from"
    swap_index "$journal.before" "$GIT_INDEX_FILE" "$owner"
    return
  fi
  is_guarded || { mv -f "$GIT_INDEX_FILE" "$GIT_INDEX_FILE-$1"; return; }
  if { [ -e "$own/index" ] && ! cmp -s "$journal.before" "$own/index"; } || ! is_index_free; then
    echo "$own/index.lock is held" >&2 && return 1
  fi
  mv -f "$GIT_INDEX_FILE" "$own/index"
}

is_sparse() { [ "$(in_repo config --bool core.sparseCheckout)" = true ]; }

# sparsely COMMAND…: in a sparse checkout, what it adds to the index outside it is not "deleted".
sparsely() {
  [ -e "$own/spwn-env-sparse" ] || is_sparse || { "$@"; return; }
  in_repo ls-files --deleted >"$GIT_INDEX_FILE.deleted"
  "$@"
  echo / >>"$GIT_INDEX_FILE.deleted"
  in_repo ls-files --deleted | { grep -vxFf "$GIT_INDEX_FILE.deleted" || :; } >"$GIT_INDEX_FILE.new"
  in_repo update-index --skip-worktree --stdin <"$GIT_INDEX_FILE.new"
  rm -f "$GIT_INDEX_FILE.deleted" "$GIT_INDEX_FILE.new"
}

# Prints the patterns of a sparse checkout, a NUL, and the files that it leaves out.
show_sparse() {
  if is_sparse; then cat "$(in_repo rev-parse --git-path info/sparse-checkout)"; else echo '/*'; fi
  printf '\0'
  if is_sparse; then in_repo ls-files -t | sed -n 's/^S //p'; fi
}

# follow_sparse PATTERNS <FILES: the other end has left these out, so they are not "deleted".
# Git's config stays as it is. The list that is kept tells `sparsely`, and the next call.
follow_sparse() {
  hold_index
  list=$own/spwn-env-sparse
  [ ! -e "$own/info/sparse-checkout" ] || in_repo ls-files -t | sed -n 's/^S //p' >"$list"
  if is_sparse; then mkdir -p "$own/info" && printf %s "$1" >"$own/info/sparse-checkout"; fi
  in_repo ls-files >"$list.tracked"
  { cat && echo /; } >"$list.new"
  { grep -sxFf "$list.tracked" "$list" || :; } | { grep -vxFf "$list.new" || :; } |
    in_repo update-index --no-skip-worktree --stdin
  { grep -xFf "$list.tracked" "$list.new" || :; } >"$list"
  in_repo update-index --skip-worktree --stdin <"$list"
  rm -f "$list.tracked" "$list.new"
  [ -s "$list" ] || rm -f "$list"
  finish_index "$(in_repo rev-parse -q --verify HEAD)"
}

# seed_index COMMIT [INDEX]: an index that knows the files' times saves reading them.
seed_index() {
  [ ! -f "${2-}" ] || cp -p "$2" "$GIT_INDEX_FILE"
  in_repo read-tree --reset --no-sparse-checkout "$1"
}

# A submodule that is not checked out is an empty folder. With none, `git commit -a` removes it.
make_submodule_folders() {
  [ -f .gitmodules ] || return 0
  in_repo -c core.quotePath=false ls-files --stage | sed -n 's/^160000 [^	]*	//p' |
    while IFS= read -r path; do [ -e "$path" ] || mkdir -p -- "$path"; done
}

# update_refs REASON 'NAME…' UPDATES: makes all or none. They are lines for `git update-ref`.
update_refs() {
  printf %s "$3" | locking "$2" update-ref --no-deref -m "$1" --stdin
}

# write_file NAME BLOB
write_file() {
  in_repo cat-file blob "$2" >"$own/$1.new"
  mv -f "$own/$1.new" "$own/$1"
}

# make_repo OBJECT_FORMAT
make_repo() {
  export GIT_DEFAULT_REF_FORMAT=files GIT_DEFAULT_HASH="$1"
  if [ "$gitdir" = .git ]; then
    [ -e .git ] || git init -q --template= .
  elif [ ! -e "$gitdir/HEAD" ]; then
    git init -q --template= --bare "$gitdir"
    in_repo config core.bare false
    in_repo config core.worktree "$PWD"
  fi
  common=$(in_repo rev-parse --git-common-dir)
  mkdir -p "$common/info" "$common/hooks"
  : >"$common/spwn-env"
}

# configure TEXT KEY…, after make_repo: replaces all values of these keys by those in TEXT.
configure() {
  text=$1 present=$(in_repo config --local --name-only --list)
  shift
  for key; do
    case $present in *"$key"*) in_repo config --unset-all -- "$key" || : ;; esac
  done
  [ -n "$text" ] || return 0
  (set -C && : >"$common/config.lock")
  { cat "$common/config" && printf '\n%s' "$text"; } >"$common/config.lock" &&
    mv -f "$common/config.lock" "$common/config" && return
  rm -f "$common/config.lock" && return 1
}

# put_file NAME MODE <CONTENT
put_file() {
  path=$(in_repo rev-parse --git-common-dir)/$1
  mkdir -p "${path%/*}"
  rm -f "$path"
  cat >"$path"
  chmod "$2" "$path"
}

drop_file() { rm -f "$(in_repo rev-parse --git-common-dir)/$1"; }

# in_lfs_store COMMAND…
in_lfs_store() {
  cd "$(in_repo rev-parse --git-common-dir)" || return
  mkdir -p lfs/objects
  cd lfs/objects || return
  "$@"
}

# receive_lfs <TAR, in the store. No file may be seen there before it is whole.
receive_lfs() {
  rm -rf ../arriving
  mkdir ../arriving
  tar -xf - -C ../arriving
  cp -Rlf ../arriving/. .
  rm -rf ../arriving
}

# add_shallow COMMIT…: it goes without their parents.
add_shallow() {
  path=$(in_repo rev-parse --git-path shallow)
  for commit; do grep -qsx "$commit" "$path" || echo "$commit" >>"$path"; done
}

# receive FOLDER <PACK: into a folder of objects that the repository borrows, or else its own.
receive() {
  [ -n "$1" ] || { in_repo index-pack --stdin >/dev/null && return; }
  borrow "$1"
  GIT_OBJECT_DIRECTORY=$1 in_repo index-pack --stdin >/dev/null
}

# receive_file FOLDER NAME BYTES <FILE: a pack, and then its index, which saves reading every object.
receive_file() {
  cat >"$1/pack/tmp_received"
  [ "$(wc -c <"$1/pack/tmp_received")" -eq "$3" ]
  mv -f "$1/pack/tmp_received" "$1/pack/$2"
  case $2 in *.idx) borrow "$1" && (sync "$1/pack/${2%idx}"* >/dev/null 2>&1 &) ;; esac
}

borrow() {
  borrowed=$(in_repo rev-parse --git-path objects/info/alternates)
  grep -qsxF "$1" "$borrowed" || printf '%s\n' "$1" >>"$borrowed"
}

# Gives a ref that is carried to all that only this repository holds. Prints what it saved, and the
# worktrees that it could not see.
save_the_rest() {
  [ -e "$gitdir" ] && own=$(in_repo rev-parse --absolute-git-dir 2>/dev/null) || return 0
  common=$(cd "$(in_repo rev-parse --git-common-dir)" && pwd -P)
  in_repo for-each-ref --format='update refs/left/%(refname:lstrip=1) %(objectname)' |
    sed -E '\#^update refs/left/((heads|tags|remotes|left|bisect|prefetch)/|stash[ -])#d' |
    in_repo update-ref --stdin
  for entry in "$common" "$common"/worktrees/*; do
    for name in "$entry"/rebase-*/autostash "$entry/MERGE_AUTOSTASH"; do
      { read -r stash <"$name"; } 2>/dev/null || continue
      in_repo update-ref "refs/left/autostash-$(printf %.8s "$stash")" "$stash"
    done
    [ "$entry" != "$own" ] || continue
    { read -r pointer <"$entry/gitdir"; } 2>/dev/null || continue
    (save_worktree "left-in-${entry##*/}" "${pointer%/.git}")
  done
}

# save_worktree BRANCH FOLDER: commits what the worktree of $entry holds. Its HEAD and its index
# are in $entry, and so outlive the folder.
save_worktree() {
  gitdir=$entry
  cd "$entry" || return
  export GIT_INDEX_FILE="$entry/index.spwn-env"
  rm -f "$GIT_INDEX_FILE" "$GIT_INDEX_FILE.lock"
  [ ! -e index ] || cp -p index "$GIT_INDEX_FILE"
  commit=$(in_repo rev-parse -q --verify HEAD) || :
  was=$(in_repo rev-parse -q --verify 'HEAD^{tree}' || in_repo hash-object -t tree /dev/null)
  { read -r saved <spwn-env-saved; } 2>/dev/null || saved=''
  if [ -e "$2/.git" ] && cd "$2"; then
    GIT_WORK_TREE=$PWD in_repo add --all --ignore-errors 2>/dev/null || echo "unread $2"
  elif [ -n "$saved" ]; then # before its container was replaced
    return 0
  else
    echo "unread $2"
  fi
  tree=$([ -e "$GIT_INDEX_FILE" ] && in_repo write-tree 2>/dev/null) || tree=$was
  [ "$saved" != "$tree $commit" ] || return 0
  if [ "$tree" != "$was" ]; then
    tip=$(in_repo -c user.name=spwn-env -c user.email=spwn-env@localhost commit-tree --no-gpg-sign \
      -m "Uncommitted work in $2" ${commit:+-p "$commit"} "$tree")
  elif [ -n "$commit" ] &&
    [ -z "$(in_repo for-each-ref --count=1 --contains="$commit" refs/heads refs/remotes)" ]; then
    tip=$commit
  else
    return 0
  fi
  branch=$1
  ! in_repo show-ref -q --verify "refs/heads/$1" || branch=$1-$(printf %.8s "$tip")
  in_repo update-ref "refs/heads/$branch" "$tip"
  echo "$tree $commit" >"$entry/spwn-env-saved"
  echo "saved $branch"
}
