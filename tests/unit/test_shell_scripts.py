"""A Mac's /bin/sh is bash 3.2, whose faults no shell that the tests can install has."""

import re

import pytest

from spwn_env.util import files

SCRIPTS = sorted(files.PACKAGE.rglob("*.sh"))
CLOSES = r"(?<!\w)[3-9][<>]&-"


def faults(script):
    """The lines that bash 3.2 gets wrong."""
    functions = re.findall(r"^\s*(\w+)\(\)", script, re.MULTILINE)
    run_by_the_shell = "|".join(["eval", r"exec(?= +(?!\d?[<>]))", *functions])
    patterns = [
        # In a function, it loses the script's "$@".
        r"\bcommand +exec\b",
        # The shell keeps a copy to restore the descriptor from, and programs inherit that copy.
        rf"(?<![\w-])({run_by_the_shell}) ('[^']*'|(?!&&|\|\|)[^;'])*{CLOSES}",
        rf"(; *\}}|^ *\}}|\bdone|\bfi|\besac)( +\d?[<>]\S+)* +{CLOSES}",
    ]
    lines = [line for line in script.replace("\\\n", " ").split("\n") if not re.match(r" *#", line)]
    return [line for line in lines if any(re.search(pattern, line) for pattern in patterns)]


def test_no_script_has_a_known_fault():
    assert SCRIPTS
    assert faults("\n".join(path.read_text() for path in SCRIPTS)) == []


@pytest.mark.parametrize(
    "line",
    [
        'true && command exec 6<>"$pipe"',
        """sh -c 'echo $$ >&4 && exec "$@" 4>&-' sh""",
        '(exec "$@" 2>&9 9>&-)',
        'eval "$client" </dev/null 4>&-',
        "call supervisor 5<&-",
        "{ client; } 2>/dev/null 4>&-",
    ],
)
def test_each_fault_is_found(line):
    assert faults(f"call() {{\n:\n}}\n{line}\nexec 4>&- && exec sleep 1\nsleep 1 4>&-") == [line]
