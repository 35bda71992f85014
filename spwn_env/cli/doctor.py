"""Diagnose this machine and this repo. Changes nothing, and exits 1 if something is broken."""

import argparse

from spwn_env import output
from spwn_env.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a list of findings")


def run(args: argparse.Namespace) -> int:
    from spwn_env.doctor import diagnose

    findings = list(diagnose())
    if args.json:
        common.print_json([finding._asdict() for finding in findings])
    else:
        for check, status, message, remedy in findings:
            text = "\n".join(filter(None, [message, remedy])).replace("\n", "\n" + " " * 20)
            print(output.harmless(f"{status:9}{check:11}{text}"))
    return int(any(finding.status == "error" for finding in findings))
