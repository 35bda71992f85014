# shellcheck shell=bash disable=SC2034
# Codex, Gemini and opencode, installed as their makers say.
has npm || packages=npm

prepare() {
  has npm || unavailable "npm is not installed"
  npm install --global --prefix "$PART" --no-audit --no-fund --ignore-scripts \
    @openai/codex@0.177.3 @google/gemini-cli@0.72.0 opencode-ai@1.19.5
}

start() {
  publish LAB_AGENTS "$PART/bin"
}
