# shellcheck shell=bash disable=SC2034
# The least that an image can be: no bash, git or libc.
needs=base

start() {
  index_packages busybox-static
  build_image busybox <<'DOCKERFILE'
FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y busybox-static && mkdir /new && cd /new \
 && mkdir -p bin etc root usr/bin && mkdir -m 1777 tmp && cp /bin/busybox bin/ \
 && for name in $(busybox --list | grep -vx busybox); do ln -s busybox "bin/$name"; done \
 && ln -s /bin/busybox usr/bin/env \
 && echo root:x:0:0:root:/root:/bin/sh >etc/passwd && echo root:x:0: >etc/group
FROM scratch
COPY --from=0 /new /
CMD ["sh"]
DOCKERFILE
}
