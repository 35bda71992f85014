import json

import pytest

from spwn_env import config
from spwn_env.config.permissions import _NEAR_THE_HOST as NEAR_THE_HOST
from spwn_env.model.spec import Spec


@pytest.mark.parametrize(
    ("text", "sudo"),
    [
        ("", True),
        ('mounts = ["/srv:ro"]', True),
        ('ssh.host = "devbox"', True),
        ("sudo = false", False),
        ('mounts = ["/srv"]', False),
        ('workspace = "bind"', False),
        ('provider = "local"', False),
        ('provider = "kubernetes"', False),
    ],
)
def test_sudo_is_on_where_no_folder_of_the_host_is_writable(checkout, text, sudo):
    spec = checkout.env_toml(text).spec
    assert (spec.sudo, NEAR_THE_HOST in spec.asks) == (sudo, False)


@pytest.mark.parametrize(
    ("described", "sudo"),
    [
        ({"capAdd": ["SYS_PTRACE"], "securityOpt": ["seccomp=unconfined"]}, True),
        ({"runArgs": ["--shm-size=1g"], "mounts": ["source=cache,target=/c,type=volume"]}, True),
        ({"privileged": True}, False),
        ({"capAdd": ["NET_ADMIN"]}, False),
        ({"runArgs": ["--network=host"]}, False),
        ({"runArgs": ["--security-opt=no-new-privileges"]}, False),
        ({"mounts": ["source=/srv,target=/srv,type=bind"]}, False),
    ],
)
def test_a_devcontainer_or_an_images_label_that_opens_the_host_turns_it_off(
    checkout, described, sudo
):
    if "runArgs" not in described:
        labelled = config.with_image_metadata(checkout.spec, checkout.repo, json.dumps([described]))
        assert labelled.sudo == sudo
    assert checkout.devcontainer(**described).spec.sudo == sudo


def test_near_the_host_the_repos_sudo_needs_approval_and_the_users_does_not(checkout):
    assert checkout.env_toml("sudo = true").spec.asks == ()
    assert NEAR_THE_HOST in checkout.env_toml('sudo = true\nmounts = ["/srv"]').spec.asks
    spec = checkout.local_toml("sudo = true").spec
    assert (spec.sudo, NEAR_THE_HOST in spec.asks) == (True, False)


def test_the_repo_needs_approval_to_undo_the_users_refusal(checkout):
    checkout.users_toml("sudo = false").env_toml("sudo = true")
    assert checkout.pending == ["use sudo, in place of your sudo = false"]


def test_the_default_does_not_change_a_session_that_has_no_sudo(checkout):
    before = Spec(workspace="sync")
    assert checkout.load(previous=before).spec == before
    assert checkout.env_toml("sudo = true").load(previous=before).spec.sudo
