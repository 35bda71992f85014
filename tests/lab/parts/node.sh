# shellcheck shell=bash disable=SC2034
# Programs from npm: the devcontainer CLI, and an npm for the full image.
has npm || packages=npm

prepare() {
  has npm || unavailable "npm is not installed"
  npm install --prefix "$PART" --no-audit --no-fund --ignore-scripts @devcontainers/cli npm@10
}

start() {
  ln -sf "$PART/node_modules/.bin/devcontainer" "$LAB/bin/"
  publish LAB_DEVCONTAINER "$LAB/bin/devcontainer"
}
