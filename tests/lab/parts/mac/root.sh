#!/usr/bin/env bash
# Usage: root.sh FOLDER LAB USER, as root in a new mount namespace.
# Makes FOLDER a root like macOS's, and waits in it as USER, who is 501:20 there.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
root=$1 lab=$2 uid=$(id -u "$3")
stdlib=$(/usr/bin/python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
docker=$(readlink -f "$(command -v docker)")

mkdir -p "$root"
mount -t tmpfs -o mode=755 mac "$root"
cd "$root"
mkdir -p System/Library dev/pts usr private/{etc,tmp,.proc,.old,.changes,.work} ".$lab"
chmod 1777 private/tmp
ln -s private/etc etc
[ -e tmp ] || ln -s private/tmp tmp
for name in bin sbin lib lib64; do ln -s "usr/$name" "$name"; done
mount --bind "$lab" ".$lab"
mount --bind "$lab/Volumes" ".$lab/Volumes"
mount -t overlay -o lowerdir=/usr,upperdir=private/.changes,workdir=private/.work usr usr
mount -t tmpfs -o mode=755 local usr/local

cp -a /etc/{alternatives,ld.so.cache} etc/
echo 'dev:x:501:20::/Users/dev:/bin/sh' >etc/passwd
echo 'staff:x:20:' >etc/group
echo '127.0.0.1 localhost' >etc/hosts

# No /proc and no /dev/shm. Our `ps` reads the hidden one.
mount -t proc proc private/.proc
ln -s private/.proc proc
ln -s /private/.proc/self/fd dev/fd
ln -s fd/0 dev/stdin && ln -s fd/1 dev/stdout && ln -s fd/2 dev/stderr
cp -a /dev/{null,zero,tty,random,urandom} dev/
mount --bind /dev/pts dev/pts

# Docker is where Docker Desktop puts it, and on no PATH.
app=Applications/Docker.app/Contents/Resources/bin
mkdir -p "$app" && touch "$app/docker"
mount --bind "$docker" "$app/docker"

cp usr/bin/cp usr/libexec/gnu-cp
rm -f usr/bin/{awk,bwrap,cp,docker,flock,getent,nproc,ps,setsid,sh,sha256sum,tac,tar,timeout}
ln -s bash usr/bin/sh
ln -s bsdtar usr/bin/tar
ln -s original-awk usr/bin/awk
install "$here/ps.py" usr/bin/ps
install "$here/cp.sh" usr/bin/cp
rm -f ".$stdlib/sitecustomize.py"
install -m 644 "$here/sitecustomize.py" ".$stdlib/"

pivot_root . private/.old
cd /
hash -r
umount --lazy /private/.old
exec setpriv --reuid "$uid" --regid 100 --clear-groups \
  unshare --user --mount --map-user=501 --map-group=20 sleep infinity
