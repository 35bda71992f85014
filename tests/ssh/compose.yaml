# A machine that cannot see the client's files, and a jump host that is the only way to its name.
x-sshd: &sshd
  image: ${LAB_IMAGE_SSHD}
  init: true
  command:
    - sh
    - -c
    - |
      ssh-keygen -qt ed25519 -N '' -f /etc/ssh/own_key
      groupadd -og "$$LAB_SOCKET_GROUP" docker && usermod -aG docker bash-user
      echo "$$LAB_SSH_KEY" >/etc/ssh/authorized_keys
      exec /usr/sbin/sshd -D -e -h /etc/ssh/own_key -o AuthorizedKeysFile=/etc/ssh/authorized_keys -o MaxStartups=100
  environment: [LAB_SSH_KEY, LAB_SOCKET_GROUP]
  ports: ["127.0.0.1::22"]

services:
  devbox:
    <<: *sshd
    volumes: ["${LAB_SOCKET}:/var/run/docker.sock"]
  jump: *sshd
