#!/usr/bin/env bash
# Usage: node.sh LAB_NETNS CGROUP READER
# A control plane and a node, in namespaces of their own, so that every process, mount and network
# device ends with this script. Its files are beside it; READER may read the kubeconfigs.
set -euo pipefail
lab_network=$1 cgroup=$2 reader=$3
here=$(dirname "$0") lab_address=10.214.0.1 address=10.214.0.2 pods=10.214.1.0/24
cd "$here"

# Prints "FOLDER CONTROLLERS PATH" for each hierarchy that we are in.
hierarchies() {
  local controllers path folder
  while IFS=: read -r _ controllers path; do
    folder=${controllers#name=}
    folder=/sys/fs/cgroup/${folder:-unified}
    [ ! -d "$folder" ] || echo "$folder ${controllers:-none} $path"
  done </proc/self/cgroup
}

# Below the cgroups that we are in, so that their limits still hold.
enter_cgroups() {
  local folder path
  while read -r folder _ path; do
    mkdir -p "$folder$path/$cgroup"
    if [ -e "$folder/cpuset.cpus" ]; then cp "$folder$path"/cpuset.{cpus,mems} "$folder$path/$cgroup/"; fi
    # By default the whole cluster would weigh as much as one of the clients that wait for it.
    if [ -e "$folder/cpu.shares" ]; then echo 6144 >"$folder$path/$cgroup/cpu.shares"; fi
    echo $$ >"$folder$path/$cgroup/cgroup.procs"
  done < <(hierarchies)
}

join_the_lab() {
  local in_lab=(nsenter "--net=$lab_network" ip)
  "${in_lab[@]}" link delete kubernetes 2>/dev/null || true
  ip link add eth0 type veth peer name kubernetes netns "$lab_network"
  "${in_lab[@]}" address add "$lab_address/30" dev kubernetes
  "${in_lab[@]}" link set kubernetes up
  "${in_lab[@]}" route add "$pods" via "$address"
  ip address add "$address/30" dev eth0
  ip link set lo up
  ip link set eth0 up
  ip route add 10.213.0.1 via "$lab_address"
  echo 1 >/proc/sys/net/ipv4/ip_forward # of this network namespace alone
}

make_mounts() {
  local table folder controllers setting
  table=$(hierarchies)
  mount -t tmpfs tmpfs /run
  mkdir -p lib logs
  mount --bind lib /var/lib
  mount --bind logs /var/log
  umount --recursive /sys/fs/cgroup
  mount -t sysfs -o ro sysfs /sys
  mount -t tmpfs tmpfs /sys/fs/cgroup
  while read -r folder controllers _; do
    mkdir "$folder"
    case $controllers in
    none) mount -t cgroup2 cgroup2 "$folder" ;;
    name=*) mount -t cgroup -o "none,$controllers" cgroup "$folder" ;;
    *) mount -t cgroup -o "$controllers" cgroup "$folder" ;;
    esac
  done <<<"$table"

  # The kubelet would set these for the whole machine. It is shown plain files, and can write none.
  mount --bind -o ro /proc/sys /proc/sys
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    echo "${setting#*=}" >"/run/${setting//\//.}"
    mount --bind -o ro "/run/${setting//\//.}" "/proc/sys/${setting%=*}"
  done
  mount --make-rshared / # within this namespace: unshare has cut it off from the machine's
}

# add_user NAME GROUP
add_user() {
  local token
  token=$(openssl rand -hex 16)
  echo "$token,$1,$1,$2" >>/run/tokens.csv
  install -m 600 -o "$reader" /dev/stdin "$1.yaml" <<YAML
apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: $1}}]
clusters: [{name: lab, cluster: {server: "https://$address:6443", certificate-authority: "$here/server.crt"}}]
users: [{name: $1, user: {token: "$token"}}]
YAML
}

write_configs() {
  openssl ecparam -genkey -noout -name prime256v1 -out /run/server.key
  openssl req -x509 -key /run/server.key -days 365 -subj /CN=lab \
    -addext "subjectAltName=IP:$address" -out server.crt
  add_user admin system:masters
  add_user developer developers
  mkdir -p /run/cni
  cat >/run/cni/pods.conflist <<JSON
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "isDefaultGateway": true,
  "ipam": {"type": "host-local", "subnet": "$pods"}}]}
JSON
  cat >/run/containerd.toml <<TOML
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
grpc.address = "$here/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "lab.invalid/pause:1"
disable_apparmor = true
restrict_oom_score_adj = true
cni = { bin_dir = "/usr/lib/cni", conf_dir = "/run/cni" }
TOML
  cat >/run/kubelet.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$here/containerd.sock
# Only the API server shares this loopback.
address: 127.0.0.1
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupsPerQOS: false
enforceNodeAllocatable: []
evictionHard: {nodefs.available: 1Mi}
failSwapOn: false
imageGCHighThresholdPercent: 100
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
protectKernelDefaults: true
resolvConf: ""
volumePluginDir: /run/volume-plugins
YAML
}

launch() { "$@" >"/var/log/$1.log" 2>&1 & }

if [ -z "${IN_NAMESPACES:-}" ]; then
  enter_cgroups
  IN_NAMESPACES=yes exec unshare --cgroup --ipc --mount --net --pid --uts --mount-proc --fork \
    --kill-child tini -- bash "$0" "$@"
fi

export HOME=/run
join_the_lab
make_mounts
write_configs
launch containerd --config /run/containerd.toml
launch etcd --data-dir /run/etcd --heartbeat-interval 500 --election-timeout 2500
launch kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$address" \
  --tls-cert-file server.crt --tls-private-key-file /run/server.key \
  --token-auth-file /run/tokens.csv --authorization-mode RBAC \
  --service-account-issuer https://lab.invalid --service-account-key-file /run/server.key \
  --service-account-signing-key-file /run/server.key --service-cluster-ip-range 10.214.2.0/24 \
  --kubelet-preferred-address-types Hostname --disable-admission-plugins TaintNodesByCondition \
  --watch-cache=false
for _ in $(seq 120); do
  if kubectl --kubeconfig admin.yaml get --raw /readyz; then break; fi
  sleep 1
done
launch kubelet --kubeconfig admin.yaml --config /run/kubelet.yaml \
  --hostname-override localhost --node-ip "$address"
launch kube-scheduler --kubeconfig admin.yaml --leader-elect=false --secure-port 0
launch kube-controller-manager --kubeconfig admin.yaml --leader-elect=false --secure-port 0 \
  --controllers namespace,resourcequota,root-ca-cert-publisher,serviceaccount
wait -n # the lab starts a new cluster in place of one that has lost a part
