# shellcheck shell=bash disable=SC2034
# Real hook managers and git-lfs, for this machine in $LAB_GIT_TOOLS and in an image.
packages="git-lfs pre-commit"
needs=debian

prepare() {
  has npm || unavailable "npm is not installed"
  npm install --prefix "$PART" --no-audit --no-fund --ignore-scripts husky@9 lefthook@1
}

start() {
  if ! { has git-lfs && has pre-commit; }; then unavailable "git-lfs or pre-commit is not installed"; fi
  debian_image git-tools "$LAB_IMAGE_DEBIAN" git-lfs nodejs pre-commit
  publish LAB_GIT_TOOLS "$PART/node_modules"
}
