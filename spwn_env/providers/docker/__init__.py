"""The Docker provider. It also serves Podman, through its Docker API."""
