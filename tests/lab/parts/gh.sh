# shellcheck shell=bash disable=SC2034
# An image with GitHub's CLI and git-lfs, and the programs that sign and make certificates here.
packages="git-lfs gnupg openssl"
needs=debian

start() { debian_image gh "$LAB_IMAGE_DEBIAN" gh git-lfs; }
