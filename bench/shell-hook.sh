#!/bin/sh
# A rival: the hook that a spwn user would write by hand, with six calls to Docker and git.
set -eu
name=bench-$SPWN_TERMINAL_ID
docker version >/dev/null
docker image inspect "$IMAGE" >/dev/null
git_dir=$(git rev-parse --path-format=absolute --git-common-dir)
docker container inspect "$name" >/dev/null 2>&1 ||
  docker run -d --init --name "$name" -w "$SPWN_WORKTREE" \
    -v "$SPWN_WORKTREE:$SPWN_WORKTREE" -v "$git_dir:$git_dir" "$IMAGE" sleep infinity >/dev/null
docker exec "$name" git config --global --add safe.directory '*'
echo "::spwn:set::exec=$(command -v docker) exec -it -w $SPWN_WORKTREE $name"
