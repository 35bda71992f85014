#!/bin/sh
# One repository, as functions for workspaces/git/repository.py. They run at both ends, in the
# repository's worktree, with $gitdir set. Paths stay quoted as git prints them.
# shellcheck disable=SC2154

in_repo() {
  git --git-dir="$gitdir" -c core.hooksPath=/dev/null -c core.fsmonitor= -c core.quotePath=true \
    -c core.protectHFS=true -c core.splitIndex=false "$@"
}

# Prints all that is carried: HEAD, the refs, what is staged, and a merge that is under way.
look() {
  [ -e "$gitdir" ] && own=$(in_repo rev-parse --git-dir 2>/dev/null) || return 0
  echo "head $(in_repo symbolic-ref -q HEAD || echo HEAD)"
  case $own in */worktrees/*) common=$own/../.. ;; *) common=$own ;; esac
  [ ! -f "$own/spwn-env" ] && [ ! -f "$common/spwn-env" ] || echo ours
  if tip=$(in_repo rev-parse -q --verify HEAD); then echo "tip $tip"; fi
  refs=$(in_repo for-each-ref --format='ref %(objectname) %(refname) %(symref) %(worktreepath)' \
    refs/heads refs/tags refs/remotes refs/stash)
  printf '%s\n' "$refs"
  case $refs in *' refs/stash '*)
    in_repo rev-list -g refs/stash | sed 's|^\(.\{8\}\).*|ref & refs/stash-\1  |' ;;
  esac
  staged=$(in_repo diff-index --cached --no-renames --ita-invisible-in-index \
    --ignore-submodules=dirty "${tip:-$(in_repo hash-object -t tree /dev/null)}" --)
  printf '%s\n' "$staged"
  case $staged in *' U	'*) in_repo ls-files --unmerged | sed 's/^/stage /' ;; esac
  for name in MERGE_HEAD MERGE_MODE MERGE_MSG SQUASH_MSG CHERRY_PICK_HEAD REVERT_HEAD; do
    [ -f "$own/$name" ] || continue
    echo "file $name $(in_repo hash-object -w --no-filters "$own/$name")"
    case $name in *_HEAD) sed 's/^/merging /' "$own/$name" ;; esac
  done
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

# look_again SUM: a checksum, and what `look` prints unless it has that one. Refs can be many.
look_again() {
  seen=$(own='' && look && look_around)
  sum=$(printf %s "$seen" | in_repo hash-object --stdin 2>/dev/null) || sum=none
  echo "$sum"
  [ "$sum" = "$1" ] || printf '%s\n' "$seen"
}

# lacks <IDS: prints those that are not here.
lacks() {
  GIT_NO_LAZY_FETCH=1 in_repo cat-file --batch-check='%(objectname)' | sed -n 's/ missing$//p'
}

# Takes git's own lock, and works on a copy of the index until `release_index`. So no `git commit`
# meets an index and a HEAD that do not belong together, which would revert what came between.
hold_index() {
  own=$(in_repo rev-parse --absolute-git-dir) waited=0
  until (set -C && : >"$own/index.lock") 2>/dev/null; do
    [ $((waited += 1)) -lt 10 ] || { echo "$own/index.lock is held" >&2 && return 1; }
    sleep 0.05
  done
  export GIT_INDEX_FILE="$own/index.spwn-env"
  trap 'rm -f "$own/index.lock" "$GIT_INDEX_FILE"' EXIT
  trap 'exit 1' TERM
  rm -f "$GIT_INDEX_FILE" "$GIT_INDEX_FILE.lock"
  [ ! -e "$own/index" ] || cp -p "$own/index" "$GIT_INDEX_FILE"
}

release_index() {
  [ ! -e "$GIT_INDEX_FILE" ] || mv -f "$GIT_INDEX_FILE" "$own/index"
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
  release_index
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

# update_refs <UPDATES: prints those that fail. Each is a line for `git update-ref --stdin`.
update_refs() {
  updates=$(cat)
  printf '%s\n' "$updates" | in_repo update-ref --no-deref -m "$1" --stdin 2>/dev/null && return
  printf '%s\n' "$updates" | while IFS= read -r update; do
    printf '%s\n' "$update" | in_repo update-ref --no-deref -m "$1" --stdin 2>/dev/null ||
      printf '%s\n' "$update"
  done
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
  borrowed=$(in_repo rev-parse --git-path objects/info/alternates)
  grep -qsxF "$1" "$borrowed" || printf '%s\n' "$1" >>"$borrowed"
  GIT_OBJECT_DIRECTORY=$1 in_repo index-pack --stdin >/dev/null
}

# The session's other worktrees do not reach the host, but its branches do. So this commits what
# only such a worktree holds, to a branch of its own.
save_other_worktrees() {
  own=$(in_repo rev-parse --absolute-git-dir 2>/dev/null) || return 0
  for entry in "$(cd "$(in_repo rev-parse --git-common-dir)" && pwd -P)"/worktrees/*; do
    [ "$entry" != "$own" ] || continue
    { read -r pointer <"$entry/gitdir"; } 2>/dev/null || continue
    (cd "$entry" && cd "${pointer%/.git}" || exit 0; save_worktree "left-in-${entry##*/}") 2>/dev/null
  done
}

save_worktree() {
  gitdir=$entry
  export GIT_INDEX_FILE="$entry/index.spwn-env" GIT_WORK_TREE="$PWD"
  rm -f "$GIT_INDEX_FILE" "$GIT_INDEX_FILE.lock"
  [ ! -e "$entry/index" ] || cp -p "$entry/index" "$GIT_INDEX_FILE"
  in_repo add --all
  tree=$(in_repo write-tree)
  commit=$(in_repo rev-parse -q --verify HEAD) || :
  if [ "$tree" != "$(in_repo rev-parse -q --verify 'HEAD^{tree}')" ]; then
    commit=$(in_repo -c user.name=spwn-env -c user.email=spwn-env@localhost commit-tree \
      -m "Uncommitted work in $PWD" ${commit:+-p "$commit"} "$tree")
  fi
  [ -z "$(in_repo for-each-ref --count=1 --contains="$commit" refs/heads refs/remotes)" ] || return 0
  in_repo update-ref "refs/heads/$1" "$commit" && echo "$1"
}
