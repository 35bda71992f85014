"""Variables in config values, and in env files. devcontainer.json's `${…}` take one pass, with no
nesting, and an unknown one is left alone."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from io import StringIO
from pathlib import Path
from shlex import quote

from spwn_env.config import reading
from spwn_env.util import files

_VARIABLE = r"\$\{(\w+)(?::([^:}]*)(?::([^}]*))?)?\}"
_HOST = ("localEnv", "env")
_ALIAS = "SPWN_ENV_FILE"  # env files hold secrets, so a Spec refers to their values by an alias


def expand(text: str, host: Mapping[str, str], container: Mapping[str, str]) -> str:
    """Fill in `${localEnv:NAME:default}` and `${containerEnv:NAME:default}`."""

    def lookup(match: re.Match[str]) -> str:
        kind, name, default = match.groups()
        if name and kind in (*_HOST, "containerEnv"):
            return (host if kind in _HOST else container).get(name, default or "")
        return match[0]

    return re.sub(_VARIABLE, lookup, text)


def expand_host(text: str, host: Mapping[str, str]) -> str:
    """Fill in the host's variables alone."""
    return _each(text, lambda match: expand(match[0], host, {}) if match[1] in _HOST else None)


def expand_known(text: str, container: Mapping[str, str]) -> str:
    """Fill in those of the container's variables that `container` has."""
    return _each(text, lambda m: container.get(m[2]) if m[1] == "containerEnv" else None)


def expand_plain(text: str, values: Mapping[str, str]) -> str:
    """Fill in variables that take no argument, such as `${localWorkspaceFolder}`."""
    return _each(text, lambda match: values.get(match[1]) if match[2] is None else None)


def host_names(text: str) -> list[str]:
    """List the host variables that `text` reads."""
    names = (name for kind, name, _ in re.findall(_VARIABLE, text) if name and kind in _HOST)
    return list(dict.fromkeys(names))


def names_a_secret(name: str) -> bool:
    return bool(
        re.search(r"(?i)TOKEN|SECRET|PASS|CREDENTIAL|(KEY|_PW|_PWD|_PIN|_AUTH|SALT)$", name)
    )


def is_private(name: str, value: str) -> bool:
    """Tell whether a variable is particular to this host, unlike those that every login has."""
    is_plain = re.fullmatch(
        r"SPWN_ENV_FILE\w+|USER(NAME)?|LOGNAME|LANG|LC_\w+|TERM|TZ|\w*(PATH|_MODEL|_REGION)", name
    )
    return not (is_plain or (value.startswith("/") and os.path.exists(value)))


def is_late(text: str) -> bool:
    """Tell whether `text` needs the host's or the container's environment."""
    return expand(text, {}, {}) != text


def as_shell_word(text: str) -> str:
    """Quote `text` for a shell on the host, which is left to fill in the host's variables."""
    word, done = "", 0
    for match in re.finditer(_VARIABLE, text):
        if match[1] in _HOST and (match[2] or "").isidentifier():
            default = re.sub(r'[$`"\\]', r"\\\g<0>", match[3] or "")
            word += f'{quote(text[done : match.start()])}"${{{match[2]}-{default}}}"'
            done = match.end()
    return word + quote(text[done:])


def split_paths(env: Mapping[str, str], worktree: str) -> tuple[dict[str, str], str]:
    """Return the variables that are taken as written, and shell text that sets the others.

    Those are paths that start with `~` or `$HOME`, search paths, and any that names itself.
    """
    plain, lines = {}, ""
    for name, text in env.items():
        starts = r"(?:^|(?<=:))" if name.endswith("PATH") else "^"
        names = r"[A-Za-z_]\w*" if name.endswith("PATH") else "HOME|PWD"
        ends = r"(?=[/:]|$)" if name.endswith("PATH") else "(?=/)"
        own = rf"\${re.escape(name)}\b|\$\{{{re.escape(name)}\}}"
        first = rf"~|\$(?:{names})|\$\{{(?:containerEnv:|env:)?(?:{names})\}}"
        parts = re.split(rf"({starts}(?:{first}){ends}|{own})", text)
        if len(parts) == 1 or not name.isidentifier():
            plain[name] = text
            continue
        read = ("HOME" if each == "~" else re.findall(r"\w+", each)[-1] for each in parts[1::2])
        parts[1::2] = (quote(worktree) if each == "PWD" else f'"${{{each}-}}"' for each in read)
        parts[::2] = (each and quote(each) for each in parts[::2])
        lines += f"export {name}={''.join(parts)}\n"
    return plain, lines


def carrier(argument: str) -> str:
    """Name the variable that takes an argument inside, when the argument reads a host variable."""
    return f"SPWN_ENV_ARGUMENT_{files.digest(argument)[:8]}"


def with_carriers(command: tuple[str, ...]) -> tuple[str, ...]:
    if not any(map(host_names, command)):
        return command
    words = (f'"${carrier(each)}"' if host_names(each) else quote(each) for each in command)
    return ("/bin/sh", "-c", f"exec {' '.join(words)}")


def _each(text: str, lookup: Callable[[re.Match[str]], str | None]) -> str:
    return re.sub(_VARIABLE, lambda m: m[0] if (found := lookup(m)) is None else found, text)


def alias(index: int, name: str, *, raw: bool = False) -> str:
    """Name the host variable that stands for `name` in the Spec's env file number `index`."""
    return f"{_ALIAS}{index + 1}{'RAW' * raw}_{name}"


def is_alias(name: str) -> bool:
    return bool(re.match(rf"{_ALIAS}\d+(RAW)?_", name))


def file_values(paths: Sequence[str]) -> dict[str, str]:
    """Read the files' values, by alias. A file that has gone, or has become a link, gives none."""
    return {
        alias(index, name, raw=raw): value
        for index, path in enumerate(paths)
        if os.path.isfile(path) and os.path.realpath(path) == path
        for raw, found in ((True, read_raw_file(path)), (False, read_file(path)))
        for name, value in found.items()
        if value is not None
    }


def read_raw_file(path: str, *, strict: bool = False) -> dict[str, str | None]:
    """Read a file as `docker run --env-file` does: the value is all after the `=`, even quotes."""
    found: dict[str, str | None] = {}
    for number, line in enumerate(reading.read_text(Path(path)).split("\n"), 1):
        name, equals, value = line.lstrip().partition("=")
        if re.fullmatch(r"[\w.-]+" if equals else r"[A-Za-z_]\w*", name):
            found[name] = value if equals else None
        elif loose := _parse(line):  # Docker refuses `export`, and spaces around the `=`
            found |= loose
        elif strict and line.strip() and not name.startswith("#"):
            raise reading.malformed(path, number, "this is not NAME=value.")
    return found


def read_file(path: str) -> dict[str, str | None]:
    """Read a file as Compose does. A name with no value is to be taken from the host."""
    # Compose also takes `NAME: value`.
    return _parse(re.sub(r"(?m)^([ \t]*[A-Za-z_]\w*): ", r"\1=", reading.read_text(Path(path))))


def _parse(text: str) -> dict[str, str | None]:
    from dotenv.parser import parse_stream

    bindings = parse_stream(StringIO(text))
    return {b.key: b.value for b in bindings if b.key and b.key.isidentifier() and b.key.isascii()}
