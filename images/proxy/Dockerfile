# The only way out of a session that has a `[network] allow` list, and the way in to its ports.
FROM debian:bookworm-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends socat tinyproxy-bin \
 && rm -rf /var/lib/apt/lists/*
COPY start.sh /start.sh
RUN chmod 755 /start.sh
USER 65534:65534
ENTRYPOINT ["/start.sh"]
