# shellcheck shell=bash disable=SC2034
# The debian image with Node.js, npm, venv and PostgreSQL.
needs="debian node"

start() {
  local tools="nodejs postgresql python3-venv"
  # shellcheck disable=SC2086 # a list of names
  index_packages $tools
  # Debian's npm is some 400 packages; npm's own is one folder.
  build_image full "$LAB/parts/node/node_modules/npm" <<DOCKERFILE
FROM $LAB_IMAGE_DEBIAN
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $tools
COPY . /usr/local/lib/node_modules/npm
RUN for name in npm npx; do ln -s ../lib/node_modules/npm/bin/\$name-cli.js /usr/local/bin/\$name; done
DOCKERFILE
}
