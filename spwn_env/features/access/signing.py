"""Signing a session's commits and tags on the host, as the user's git would.

Inside, the format is always OpenPGP: git then takes the signature from a pipe, and stores whatever
kind it is.
"""

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from spwn_env.errors import SpwnEnvError
from spwn_env.features.access.grant import Refused
from spwn_env.model.repo import Repo
from spwn_env.util import output, process

if TYPE_CHECKING:
    from spwn_env.features.access.calls import Command

_LARGEST = 1 << 20
_SECONDS = 120  # for a touch of a hardware key
_PERSON = rb"[^\n<>]*<[^\n<>]*> -?\d+ [+-]\d{4}\n"
_OBJECT = re.compile(
    rb"(?:tree %(id)s(?:parent %(id)s)*author %(who)scommitter %(who)s"
    rb"|object %(id)stype (?:commit|tree|blob|tag)\ntag [^\n]+\ntagger %(who)s)"
    rb"(?:[^\n]+\n)*\n[^\0]*" % {b"id": rb"[0-9a-f]{40,64}\n", b"who": _PERSON}
)


def config_inside(config: Mapping[str, str], program: str) -> str:
    chosen = (key.split(".") for key in ("commit.gpgsign", "tag.gpgsign", "tag.forcesignannotated"))
    return f"[gpg]\n\tformat = openpgp\n\tprogram = {program}\n" + "".join(
        f"[{section}]\n\t{name} = true\n"
        for section, name in chosen
        if config.get(f"{section}.{name}", "").lower() in ("true", "yes", "on", "1")
    )


def sign(command: "Command", repo: Repo, host: Mapping[str, str]) -> None:
    from tempfile import TemporaryDirectory

    payload = command.stdin.read(_LARGEST + 1)
    if len(payload) > _LARGEST or not _OBJECT.fullmatch(payload):
        raise Refused("Only commits and tags are signed.")
    with TemporaryDirectory() as folder:
        command.write(_signature(payload, repo.git_config(), host, folder))
    command.write_error(b"\n[GNUPG:] SIG_CREATED \n")  # git looks for this
    subject = os.fsdecode(payload.partition(b"\n\n")[2].partition(b"\n")[0])
    command.log(f"signed a {'commit' if payload.startswith(b'tree') else 'tag'}: {subject}")


def _signature(
    payload: bytes, config: Mapping[str, str], host: Mapping[str, str], folder: str
) -> bytes:
    from pathlib import Path

    def run(*argv: str, input: bytes = b"") -> bytes:
        done = process.run(argv, input=input, env=host, cwd=folder, timeout=_SECONDS)
        if done.returncode:
            raise SpwnEnvError(
                f"Signing failed on the user's machine: {output.harmless(done.stderr).strip()}",
                "The user can unlock the key there. `--no-gpg-sign` does without.",
            )
        return done.stdout

    kind, key = config.get("gpg.format", "openpgp"), config.get("user.signingkey", "")
    usual = {"ssh": "ssh-keygen", "x509": "gpgsm"}.get(kind, config.get("gpg.program", "gpg"))
    program = os.path.expanduser(config.get(f"gpg.{kind}.program", usual))
    if kind != "ssh":
        user = f"{config.get('user.name', '')} <{config.get('user.email', '')}>"
        return run(program, "--status-fd=2", "-bsau", key or user, input=payload)
    if not key and (finder := config.get("gpg.ssh.defaultkeycommand")):
        key = os.fsdecode(run("sh", "-c", finder)).partition("\n")[0]
    if key.startswith(("key::", "ssh-")):  # the agent has the private half
        Path(folder, "key").write_text(key.removeprefix("key::"))
        key = f"{folder}/key"
    Path(folder, "payload").write_bytes(payload)
    run(program, "-Y", "sign", "-n", "git", "-f", os.path.expanduser(key), f"{folder}/payload")
    return Path(folder, "payload.sig").read_bytes()
