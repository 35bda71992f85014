# shellcheck shell=bash
# The source of the first release, from this repo's history, for the tests of an upgrade.
COMMIT=3859c8a

prepare() {
  git -C "$CHECKOUT" cat-file -e "$COMMIT" ||
    unavailable "this clone lacks commit $COMMIT: run git fetch --unshallow"
  rm -rf "$PART/source"
  mkdir "$PART/source"
  git -C "$CHECKOUT" archive "$COMMIT" spwn_env images | tar -x -C "$PART/source"
}

start() { publish LAB_RELEASE "$PART/source"; }
