#!/bin/sh
# The guest's first process. $SHARE comes from the kernel's command line.
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
# QEMU's fixed addresses. The second leads to the computer's loopback, as on a Mac.
guest=10.0.2.15 computer=10.0.2.2

mkdir -p /dev/shm "$SHARE"
mount -t tmpfs tmpfs /dev/shm
mount -t cgroup2 cgroup2 /sys/fs/cgroup
modprobe -a overlay virtio_net virtiofs
mount -t virtiofs share "$SHARE"
mount --make-rshared /
# Unless it is read-only, runc runs a fresh copy of itself, which QEMU must translate each time.
mount --bind -o ro "$(command -v runc)" "$(command -v runc)"

ip link set lo up
ip link set eth0 up
ip address add "$guest/24" dev eth0
ip route add default via "$computer"
# A port that QEMU forwards arrives on the guest's loopback, where sessions publish theirs.
sysctl -q net.ipv4.conf.eth0.route_localnet=1
iptables -t nat -A PREROUTING -i eth0 -p tcp -j DNAT --to-destination 127.0.0.1
echo "nameserver $guest" >/etc/resolv.conf
dnsmasq --no-resolv --local=/#/ --host-record="host.docker.internal,$computer"

# Emulated, containerd is slower to start than dockerd would wait for one of its own.
containerd --log-level warn &
until [ -S /run/containerd/containerd.sock ]; do sleep 1; done
exec tini -- dockerd --log-level warn --containerd /run/containerd/containerd.sock \
  -H tcp://127.0.0.1:2375 --tls=false
