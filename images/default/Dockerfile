# The environment of a repo that describes none. spwn-env adds the user and the agent.
FROM debian:bookworm-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
      ca-certificates curl git jq less make openssh-client procps python3 python3-venv ripgrep \
 && rm -rf /var/lib/apt/lists/*
