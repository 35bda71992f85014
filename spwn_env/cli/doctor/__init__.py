"""Diagnose this machine and this repo. Changes nothing, and exits 1 if something is broken."""

import argparse
import os
from collections.abc import Iterator

from spwn_env import config
from spwn_env.cli import common
from spwn_env.cli.doctor import hooks, machine
from spwn_env.config import approval
from spwn_env.errors import SpwnEnvError
from spwn_env.integrations import spwn
from spwn_env.model.finding import Finding, failed
from spwn_env.model.repo import Repo, find_repo
from spwn_env.model.spec import Spec
from spwn_env.providers import support
from spwn_env.util import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a list of findings")


def run(args: argparse.Namespace) -> int:
    findings = list(diagnose())
    if args.json:
        common.print_json([finding._asdict() for finding in findings])
    else:
        for check, status, message, remedy in findings:
            text = "\n".join(filter(None, [message, remedy])).replace("\n", "\n" + " " * 20)
            print(output.harmless(f"{status:9}{check:11}{text}"))
    return int(any(finding.status == "error" for finding in findings))


def diagnose() -> Iterator[Finding]:
    repo, spec = None, None
    try:
        repo = find_repo(os.getcwd())
    except SpwnEnvError as error:
        message = f"{error.cause} {spwn.NO_HOOK_RULE}"
        yield Finding("repo", "warning", message, "Run this in a repo to check its set-up too.")
        spec = Spec()
    yield from hooks.check(repo)
    if repo:
        try:
            loaded = config.load(repo, preview=True)
            spec = loaded.spec
            yield Finding("config", "ok", f"The provider is {spec.provider}.")
            for warning in loaded.warnings:
                yield Finding("config", "warning", warning, "`spwn-env config` shows the rest.")
            yield (consent := _approval(repo, spec))
            if consent.status != "ok" and _is_remote(spec):
                spec = None  # reaching that machine is among the things to approve
        except SpwnEnvError as error:
            yield failed("config", error)
    answers = True
    for finding in _provider(spec) if spec else ():
        answers &= not (finding.check == "engine" and finding.status == "error")
        yield finding
    yield from machine.agent()
    yield from machine.disk()
    yield from machine.sessions(search_engines=answers)


def _provider(spec: Spec) -> Iterator[Finding]:
    try:
        support.require(spec)
        yield from support.load(support.of(spec)).diagnose(spec)
    except SpwnEnvError as error:
        yield failed("remote" if _is_remote(spec) else "engine", error)


def _is_remote(spec: Spec) -> bool:
    return bool(spec.ssh) or support.of(spec).is_remote


def _approval(repo: Repo, spec: Spec) -> Finding:
    if waiting := list(dict.fromkeys([*approval.pending(repo, spec), *approval.waiting(repo)])):
        message = approval.describe(repo, waiting)
        return Finding("approval", "error", message, "Run `spwn-env approve`.")
    return Finding("approval", "ok", "Nothing waits for it.")
