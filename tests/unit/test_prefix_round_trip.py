"""Seeded properties: a prefix survives spwn's parser, and leads back to its own session alone."""

import shlex
import sys

import pytest

from spwn_env.entry import launcher
from spwn_env.integrations import spwn
from spwn_env.model.session import Session
from tests.support.samples import awkward
from tests.support.spwn import Event


@pytest.mark.parametrize("seed", range(3))
def test_a_reported_prefix_names_its_session(seed, tmp_path, monkeypatch, capfd):
    folders = [text for text in awkward(f"folders {seed}", 400) if text.isprintable()]
    ids = filter(None, awkward(f"ids {seed}", 400))
    for folder, id in zip(folders, ids, strict=False):
        monkeypatch.setenv("XDG_STATE_HOME", f"{tmp_path}/state{folder}")
        session, event = Session.named(id), Event()
        spwn.report_prefixes(session, sys.stdout)
        event.read(capfd.readouterr().out)
        assert shlex.split(event.values["execHeadless"]) == [str(session.launcher), "--pipe"]

        monkeypatch.setenv("SPWN_EXEC", event.values["exec"])
        found = launcher.session_of(spwn.stored_prefix())
        assert (found.id, found.folder) == (id, session.folder)


@pytest.mark.parametrize("seed", range(3))
def test_other_text_names_no_session_and_no_container(seed, monkeypatch):
    monkeypatch.delenv("SPWN_TERMINAL_ID", raising=False)
    for text in awkward(seed, 300):
        for stored in text, f"/usr/bin/docker exec -it {text}", f"/{text}/enter --tty":
            monkeypatch.setenv("SPWN_EXEC", stored)
            assert launcher.session_of(spwn.stored_prefix()) is None, stored
            assert spwn.shell_example_container(spwn.stored_prefix()) is None, stored
