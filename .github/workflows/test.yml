name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
          init-shell: none
      - name: Allow user namespaces, for the sandbox, rootless Podman and the imitation of a Mac
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # The lab starts engines of its own only as root on Debian, with no other engine in reach.
      # Its Kubernetes needs cgroup v1, so that is skipped here, where .ci/run would fail it.
      - name: Lint and test
        run: |
          docker run --rm --init --privileged --cgroupns=host \
            --volume "$PWD:/checkout" --workdir /checkout --volume /var/tmp \
            --volume /lib/modules:/lib/modules:ro \
            --volume "$RUNNER_TEMP/bin/micromamba:/usr/local/bin/micromamba:ro" \
            debian:12 sh -ec '
              apt-get update
              apt-get install -y --no-install-recommends ca-certificates curl git make procps python3-venv
              git config --system safe.directory /checkout
              make --keep-going lint test'

  macos:
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: The tests that need no engine
        run: |
          make unit
          tests/lab/lab tool pytest tests/e2e/test_mac.py -k local_provider
