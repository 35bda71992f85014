#!/bin/sh
# ALLOW: the host names that pass, where *.example.org stands for its subdomains.
# CLIENTS: the session's subnet. FORWARD: ports to pass in, as PORT:HOST:PORT.
set -efu
cd /tmp

for name in $ALLOW; do
  printf '%s\n' "$name"
done | sed -e 's/\./\\./g' -e 's/^\*/[a-z0-9_.-]+/' -e 's/.*/^&\\.?$/' >allowed

cat >tinyproxy.conf <<CONF
Port 3128
Allow $CLIENTS
Filter "/tmp/allowed"
FilterType ere
FilterDefaultDeny Yes
LogLevel Info
MaxClients 500
Timeout 3600
CONF

for route in $FORWARD; do
  socat -t 3600 "TCP-LISTEN:${route%%:*},fork,reuseaddr,backlog=128" "TCP:${route#*:}" &
done
# Of its log, which names every URL, only the refusals and what tells of its health are kept.
tinyproxy -d -c tinyproxy.conf 2>&1 | sed -E -u '/Accepting connections/!{/^(CONNECT|INFO)/d}'
