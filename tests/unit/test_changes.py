"""Which changes of config a running environment can take."""

import pytest
from msgspec.structs import replace

from spwn_env import changes
from spwn_env.model.migrations import ADDED_LATER
from spwn_env.model.record import Record, Request
from spwn_env.model.spec import Access, Build, Cache, Limits, Mount, Services, Spec, Ssh, Step

SYNCED = Spec(image="a", workspace="sync")
SETUP = (Step("update_content", "setup", (("make",),)),)


def between(old, new, had=None, has=None):
    records = (
        Record(id="one", request=Request("/"), created=0, spec=spec, fingerprints=known or {})
        for spec, known in ((old, had), (new, has))
    )
    return changes.between(*records)[:2]


@pytest.mark.parametrize(
    ("fields", "key"),
    [
        ({"access": Access(git="push")}, "access.git"),
        ({"access": Access(ports=(5432,))}, "access.ports"),
        ({"env": {"A": "1"}}, "env"),
        ({"late_env": {"A": "${localEnv:B}"}}, "env"),
        ({"pass_env": ("A",)}, "pass_env"),
        ({"ports": (3000,)}, "ports"),
        ({"services": Services(("compose.yaml",))}, "services"),
        ({"copy": (".env",)}, "copy"),
        ({"tools": ("node@22",)}, "tools"),
        ({"packages": ("jq",)}, "packages"),
        ({"limits": Limits(memory=1 << 30)}, "limits.memory"),
        ({"steps": SETUP, "cache": Cache(("lock",), ("deps",))}, "setup"),
    ],
)
def test_live_keys(fields, key):
    changed = replace(SYNCED, **fields)
    assert between(SYNCED, changed) == between(changed, SYNCED) == ([key], [])


@pytest.mark.parametrize(
    ("fields", "key"),
    [
        ({"image": "b"}, "image"),
        ({"user": "dev"}, "user"),
        ({"mounts": (Mount("/a", "/b"),)}, "mounts"),
        ({"workspace": "bind"}, "workspace"),
        ({"allow": ()}, "network.allow"),
        ({"sudo": True}, "sudo"),
        ({"limits": Limits(shm=1)}, "limits.shm"),
        ({"access": Access(agent_secrets=True)}, "access.agent_secrets"),
        ({"access": Access(api_keys="proxy")}, "access.api_keys"),  # open panes have the real key
    ],
)
def test_keys_that_need_a_new_environment(fields, key):
    changed = replace(SYNCED, **fields)
    assert between(SYNCED, changed) == between(changed, SYNCED) == ([key], [key])


def test_what_follows_from_the_release_is_no_change():
    old = replace(SYNCED, allow=("a.test", "b.test"))
    new = replace(old, asks=("x",), edition=9, allow=("b.test", "a.test", *ADDED_LATER))
    assert between(old, new) == ([], [])
    assert between(new, old) == (["network.allow"], [])
    remote = Spec(provider="ssh", ssh=Ssh("box"))
    assert between(remote, replace(remote, workspace="sync")) == ([], [])


def test_a_key_that_the_provider_ignores_costs_nothing():
    local = Spec(provider="local")
    assert between(local, replace(local, image="b")) == (["image"], [])


def test_mounted_outputs_need_a_new_environment():
    bound = Spec(steps=SETUP, cache=Cache(("lock",), ("deps",)))
    assert between(bound, replace(bound, cache=Cache(("lock", "more"), ("deps",))))[1] == []
    assert between(bound, replace(bound, cache=Cache(("lock",), ("other",))))[1] == ["setup"]


def test_fingerprints_are_named_by_their_keys():
    built = Spec(build=Build("/Dockerfile", "/"))
    had = dict.fromkeys(["image", "image for db", "setup inputs"], "old")
    assert between(built, built, had, had) == ([], [])
    keys, needing_new = between(built, built, had, dict.fromkeys(had, "new"))
    assert (keys, needing_new) == (["dockerfile", "services", "setup.inputs"], ["dockerfile"])


def test_only_a_service_that_stays_and_differs_restarts():
    def record(**services):
        spec = Spec(services=Services((), model={"services": services}))
        return Record(id="one", request=Request("/"), created=0, spec=spec)

    old = record(same={}, edited={"command": "a"}, removed={})
    new = record(same={}, edited={"command": "b"}, added={})
    assert changes.restarted_services(old, new) == ["edited"]
