# shellcheck shell=bash disable=SC2034
# What it takes to build and install spwn-env with no index, served as $LAB_WWW/wheels too.
inputs=pyproject.toml

prepare() {
  exclusively uv install_uv
  "$LAB/uv/bin/python" - "$CHECKOUT/pyproject.toml" >"$PART/requirements.txt" <<'PYTHON'
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    project = tomllib.load(file)
print(*project["build-system"]["requires"], *project["project"]["dependencies"], sep="\n")
PYTHON
  "$LAB/uv/bin/pip" wheel -q --wheel-dir "$LAB/www/wheels" -r "$PART/requirements.txt"
}

start() {
  publish LAB_WHEELS "$LAB/www/wheels"
  publish LAB_PIP "$LAB/uv/bin/pip"
}
