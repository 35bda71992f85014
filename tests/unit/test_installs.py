"""Which packages a derived image gets, and what becomes of those that cannot be had."""

from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest
from msgspec.structs import replace

from spwn_env.errors import UsageError
from spwn_env.model.record import Image
from spwn_env.model.spec import Spec
from spwn_env.model.system import System
from spwn_env.providers.docker import container, user_image
from spwn_env.providers.docker.provider import DockerProvider


class Images:
    """An engine whose one image has apt and perl. Installing any of `absent` fails the batch."""

    def __init__(self):
        self.programs, self.made, self.absent, self.tried = {"apt-get", "perl"}, {}, set(), []

    def try_packages(self, names):
        self.tried.append(list(names))
        if self.absent & {*names}:
            return "no such package"
        self.programs |= {*names}
        return ""

    def commit(self, helper, tag, system, labels):
        self.made[tag] = Image(tag, replace(system, programs=dict.fromkeys(self.programs, "")))
        return self.made[tag]

    def provider(self, workspace):
        spec, session = Spec(workspace=workspace, sudo=True), MagicMock()
        session.record.fingerprints, session.state.engine.image = {"image": "base"}, None
        if (tag := user_image._tag("base", spec)) not in self.made:
            self.commit(None, tag, System("me", "/in"), {})
        return DockerProvider(session, spec)

    def prepared(self, workspace):
        (provider := self.provider(workspace)).prepare()
        return provider.image


@pytest.fixture
def images(tmp_path, monkeypatch):
    images = Images()
    for name in ("XDG_CACHE_HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(user_image, "find", lambda _, tag: images.made.get(tag))
    monkeypatch.setattr(user_image, "_commit", images.commit)
    monkeypatch.setattr(user_image.Installer, "try_packages", images.try_packages)
    monkeypatch.setattr(user_image.registries, "of", lambda *_: MagicMock(script="", exports=""))
    monkeypatch.setattr(container, "helper", lambda *_: nullcontext(MagicMock()))
    monkeypatch.setattr(DockerProvider, "engine", MagicMock())
    monkeypatch.setattr(DockerProvider, "machine", MagicMock(vm=None))
    return images


def test_git_comes_once_with_the_other_packages(images):
    assert images.prepared("sync") == images.prepared("sync")
    assert images.tried == [["git", "sudo", "ca-certificates"]]


def test_a_synced_session_gets_git_though_another_package_fails(images):
    images.absent = {"sudo"}
    system = images.prepared("sync").system
    assert ("git" in system.programs, list(system.lacking)) == (True, ["sudo"])


def test_only_a_bound_session_does_without_git_and_its_failure_is_not_the_next_ones(images):
    images.absent = {"git"}
    assert "git" in images.prepared("bind").system.lacking
    with pytest.raises(UsageError, match="The image has no git"):
        images.prepared("sync")
    images.absent = set()
    assert "git" in images.prepared("sync").system.programs


def test_an_image_with_no_package_manager_is_refused_for_the_sync(images):
    images.programs, images.absent = set(), {"git"}
    assert images.prepared("bind").system.programs == {}
    with pytest.raises(UsageError, match="The image has no git"):
        images.prepared("sync")


def test_saving_work_takes_the_recorded_image_and_installs_nothing(images):
    provider = images.provider("sync")
    images.programs.add("git")
    provider.session.state.engine.image = stored = images.commit(None, "old", System("", ""), {})
    assert (provider.image_with("git"), images.tried) == (stored, [])
