"""What `make test-all` adds to `make test`, which has to stay well within half an hour.

Each of these repeats a test of `make test` on one more target, or at a larger scale.
"""

import re

_PATTERNS = (
    r"test_conformance\.py::.*\[(docker_ssh|podman)\]",
    r"test_conformance\.py::TestFeatures::.*\[mac(_sync)?\]",
    r"test_agent_conformance\.py::.*\[(docker_sync|ssh)-(codex|gemini)",
    r"test_(git_tools|git_checkouts|access_keys)\.py::.*\bsync\b",
    r"test_access\.py::.*\[kubernetes\]",
    r"test_fork\.py::.*\[ssh\]",
    r"test_kubernetes\.py::test_twenty_sessions",
    r"test_docker_sync\.py::test_a_port_of_docker_over_ssh",
    r"test_faults\.py::test_random_operations.*\[2\]",
    r"test_sync\.py::test_random_edits.*\[[12]\]",
)


def is_extended(test_id):
    return any(re.search(pattern, test_id) for pattern in _PATTERNS)
