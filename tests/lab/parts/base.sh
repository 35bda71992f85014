# shellcheck shell=bash disable=SC2034
# debian:bookworm-slim. The lab's own engine reaches no registry or mirror, so it gets a stand-in
# whose apt reads an index on the bridge, where all of $LAB/www is served as $LAB_WWW.
packages="apt-utils debian-archive-keyring mmdebstrap"
needs=docker
inputs="images/*/Dockerfile"

MIRROR="deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian bookworm main"

make_root() {
  echo "$MIRROR" >"$PART/sources.list"
  # shellcheck disable=SC2016 # the hooks' own arguments
  mmdebstrap --variant=apt --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/'{doc,info,locale}'/*' \
    --customize-hook='printf "#!/bin/sh\nexit 101\n" >"$1/usr/sbin/policy-rc.d"' \
    --customize-hook='chmod +x "$1/usr/sbin/policy-rc.d"' \
    --customize-hook="echo 'deb [trusted=yes] $LAB_WWW/apt ./' >\"\$1/etc/apt/sources.list\"" \
    --customize-hook="download /var/lib/dpkg/status $PART/status" \
    bookworm "$PART/new.tar" "$PART/sources.list"
  mv "$PART/new.tar" "$PART/root.tar"
}

# An apt that downloads what the image lacks, whatever this machine has.
update_lists() {
  mkdir -p "$PART/lists/partial"
  cat >"$PART/apt.conf" <<CONF
Dir::Etc::SourceList "$PART/sources.list";
Dir::Etc::SourceParts "/nonexistent";
Dir::State::Lists "$PART/lists";
Dir::State::Status "$PART/status";
Dir::Cache "$PART";
Dir::Cache::Archives "$LAB/www/apt";
CONF
  apt-get -c "$PART/apt.conf" update -qq
}

packages_of_our_images() {
  cat "$CHECKOUT"/images/*/Dockerfile | tr -d '\\\n' | grep -oE 'apt-get install[^&;]*' |
    tr -s ' ' '\n' | grep -vE '^(-|apt-get$|install$)'
}

start() {
  if ! own_engine; then
    docker image inspect debian:bookworm-slim >/dev/null || docker pull debian:bookworm-slim
    return
  fi
  publish LAB_WWW "http://$LAB_BRIDGE:8800"
  serve www /usr/bin/python3 -m http.server --bind "$LAB_BRIDGE" --directory "$LAB/www" 8800
  [ -e "$PART/root.tar" ] || make_root
  exclusively index update_lists
  # shellcheck disable=SC2046 # a list of names
  index_packages $(packages_of_our_images)
  docker image inspect debian:bookworm-slim >/dev/null ||
    docker import -c 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
      -c 'CMD ["bash"]' "$PART/root.tar" debian:bookworm-slim
}
