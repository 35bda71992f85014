# shellcheck shell=bash disable=SC2034
# The full image with pnpm, yarn and uv, and real packages for tests/support/index.py to serve.
needs=full

prepare() {
  has npm || unavailable "npm is not installed"
  local npm=(npm install --no-audit --no-fund --ignore-scripts) manifest
  "${npm[@]}" --prefix "$PART/tools" pnpm@9 yarn@1
  "${npm[@]}" --prefix "$PART/npm" husky@9 vite@5 ms@2
  for manifest in "$PART"/npm/node_modules/{*,@*/*}/package.json; do
    [ ! -e "$manifest" ] || tar -czf "${manifest%/*}.tgz" -C "${manifest%/*/*}" "$(basename "${manifest%/*}")"
  done
  exclusively uv install_uv
  cp "$LAB/uv/bin/uv" "$PART/tools/"
  "$LAB/uv/bin/pip" download -q --only-binary=:all: --python-version 3.11 --dest "$PART/wheels" \
    alembic pg8000 hatchling editables
}

start() {
  build_image projects "$PART/tools" <<DOCKERFILE
FROM $LAB_IMAGE_FULL
COPY . /opt/tools
RUN ln -s /opt/tools/uv /opt/tools/node_modules/.bin/* /usr/local/bin/
DOCKERFILE
  publish LAB_PACKAGES "$PART"
}
