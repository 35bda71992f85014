# shellcheck shell=bash disable=SC2034
# A Kubernetes cluster of one node (kubernetes/node.sh), with a kubeconfig for its administrator
# and one for a user who has no rights. Pods reach the lab's bridge, and no registry.
packages="containerd containernetworking-plugins iproute2 openssl runc tini"
needs="busybox debian"

cgroup=spwn-env-lab-$(checksum <<<"$LAB")

prepare() {
  can_install || unavailable "starting a cluster takes root on Debian"
  [ -d /sys/fs/cgroup/memory ] || unavailable "the lab's cluster has been made for cgroup v1 only"
  conda_install etcd kubernetes-{client,node,server}=1.34
}

as_admin() { in_network kubectl --kubeconfig "$PART/node/admin.yaml" --cache-dir "$PART/node/cache" "$@"; }
node_images() { ctr --address "$PART/node/containerd.sock" --namespace k8s.io images "$@"; }

# The kubelet would pull an image whose tag is `latest`, so each becomes lab.invalid/NAME:1.
load_images() {
  local name
  build_image pause <<<"FROM $LAB_IMAGE_BUSYBOX"$'\nCMD ["sleep", "2147483647"]'
  build_image people <<DOCKERFILE
FROM $LAB_IMAGE_DEBIAN
RUN useradd -m -u 1000 -s /bin/bash first && useradd -m -u 1234 second
ENV HOME=/root PATH=/opt/tools:\$PATH
DOCKERFILE
  wait_until node_images list
  docker save spwn-env-lab/{busybox,debian,pause,people} | node_images import -
  for name in busybox debian pause people; do
    node_images tag --force "docker.io/spwn-env-lab/$name:latest" "lab.invalid/$name:1"
  done
}

start() {
  own_engine || unavailable "the cluster is started only in the lab's own network"
  ln -sf "$PART/conda/bin/kubectl" "$LAB/bin/"
  if ! is_alive "$RUN/kubernetes.server"; then
    stop
    mkdir -p "$PART/node"
    cp "$LAB_SOURCE/parts/kubernetes/node.sh" "$PART/node/" # it outlives the checkout
    serve kubernetes env -i PATH="$PART/conda/bin:/usr/sbin:/usr/bin:/sbin:/bin" \
      tini -sg -- bash "$PART/node/node.sh" "$LAB_NETNS" "$cgroup" "$TEST_USER"
  fi
  load_images
  wait_until as_admin wait --for=condition=Ready node/localhost --timeout=20s
  wait_until as_admin get serviceaccount default
  publish LAB_KUBERNETES_ADMIN "$PART/node/admin.yaml"
  publish LAB_KUBERNETES_USER "$PART/node/developer.yaml"
}

stop() {
  rm -rf "$PART/node"
  find /sys/fs/cgroup -depth -type d \( -name "$cgroup" -o -path "*/$cgroup/*" \) -delete || true
}
