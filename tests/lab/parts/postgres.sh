# shellcheck shell=bash disable=SC2034
# PostgreSQL in the manner of its official image: a VOLUME, an exposed port, its own user.
needs=full

start() {
  build_image postgres <<DOCKERFILE
FROM $LAB_IMAGE_FULL
RUN ln -s /usr/lib/postgresql/*/bin/* /usr/local/bin/ && install -d -o postgres -m 700 /data
USER postgres
RUN initdb --auth=trust /data && echo 'host all all all trust' >>/data/pg_hba.conf
VOLUME /data
EXPOSE 5432
STOPSIGNAL SIGINT
CMD ["postgres", "-D", "/data", "-c", "listen_addresses=*", "-c", "fsync=off"]
DOCKERFILE
}
