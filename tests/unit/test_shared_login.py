import os
import subprocess

import pytest

from spwn_env.features.agents import CLAUDE, login


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("CLAUDE_CONFIG_DIR", raising=False)
    login.shared_folder(CLAUDE).mkdir(parents=True)
    host = CLAUDE.host_folder / CLAUDE.login
    host.write_text('{"n": 0}')
    login.share_all()
    return host, login.shared_folder(CLAUDE) / CLAUDE.login


def renew(path, text):
    path.with_name("new").write_text(text)
    os.utime(path.with_name("new"), (1, 1))  # clocks differ, so age must not decide
    path.with_name("new").replace(path)


def is_shared():
    return subprocess.run(["sh", "-c", login.shell_test()]).returncode == 0


@pytest.mark.parametrize("side", [0, 1])
def test_a_login_renewed_on_either_side_reaches_the_other(paths, side):
    assert is_shared()
    renew(paths[side], '{"n": 1}')
    assert not is_shared()
    login.share_all()
    assert [path.read_text() for path in paths] == ['{"n": 1}'] * 2
    assert is_shared()


@pytest.mark.parametrize("planted", ["link", "pipe", "folder", "text", "nothing"])
def test_only_a_login_is_taken_from_a_session(paths, tmp_path, planted):
    host, shared = paths
    (tmp_path / "private.json").write_text('{"private": 1}')
    shared.unlink()
    {
        "link": lambda: shared.symlink_to(tmp_path / "private.json"),
        "pipe": lambda: os.mkfifo(shared),
        "folder": shared.mkdir,
        "text": lambda: shared.write_text("not JSON"),
        "nothing": lambda: None,
    }[planted]()
    login.share_all()
    assert host.read_text() == shared.read_text() == '{"n": 0}'


def test_a_logout_on_the_host_spreads_and_a_later_login_inside_stays(paths):
    host, shared = paths
    host.unlink()
    login.share_all()
    assert not shared.exists()
    shared.write_text('{"n": 2}')
    login.share_all()
    assert (shared.exists(), host.exists(), is_shared()) == (True, False, True)
