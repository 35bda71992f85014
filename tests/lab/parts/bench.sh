# shellcheck shell=bash disable=SC2034,SC2016
# A real npm project for `make bench`, with its packages served at $LAB_WWW/npm.
optional=yes
needs="base node"

prepare() {
  has npm || unavailable "npm is not installed"
  cd "$PART" || return
  echo '{"dependencies": {"eslint": "8.57.1", "express": "4.21.2", "typescript": "5.6.3"}}' >package.json
  npm install --package-lock-only --no-audit --no-fund
  mkdir -p "$LAB/www/npm"
  node -e '
    for (const [path, { version }] of Object.entries(require("./package-lock.json").packages))
      if (path) console.log(`${path.split("node_modules/").pop()}@${version}`)
  ' | sort -u | xargs npm pack --silent --pack-destination "$LAB/www/npm"
}

start() { publish LAB_BENCH_NPM "$PART"; }
