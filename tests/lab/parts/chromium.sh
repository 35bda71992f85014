# shellcheck shell=bash disable=SC2034
# A real browser, for `make test-all`.
packages=chromium
optional=yes

start() {
  has chromium || unavailable "chromium is not installed"
  publish LAB_CHROMIUM "$(command -v chromium)"
}
