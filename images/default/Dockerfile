# The environment of a repo that describes none. spwn-env adds the user and the agent.
FROM debian:trixie-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
      ca-certificates curl gh git git-lfs jq less make openssh-client procps python3 python3-venv ripgrep \
 && rm -rf /var/lib/apt/lists/*
