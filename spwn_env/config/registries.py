"""The host's package registries and certificate authorities, without any credential.

A variable stays a variable, and a file a file, so a repo's own settings win as on the host.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from operator import call
from pathlib import Path
from shlex import join
from typing import Any, NamedTuple

import msgspec

from spwn_env import scripts
from spwn_env.config import reading, secret_store
from spwn_env.errors import UsageError
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.providers import support
from spwn_env.util import files, toml

# Each is read on the host, and names one bundle inside.
_TRUST = (
    *("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "CURL_CA_BUNDLE", "PIP_CERT"),
    *("REQUESTS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "DENO_CERT", "HEX_CACERTS_PATH"),
    *("CONDA_SSL_VERIFY", "NIX_SSL_CERT_FILE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
)
_SYSTEM_ROOTS = (
    *("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"),
    *("/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"),
)
_NAMES_AUTHORITIES = (
    rf"(?i:{'|'.join(_TRUST)}|SSL_CERT_DIR|GIT_SSL_CAPATH|npm_config_cafile"
    r"|cafile|\w+\.cert|http\.(.*\.)?(ssl)?ca(info|path)|(https)?caFilePath)"
)
_GO = r"GO(PROXY|PRIVATE|NOPROXY|SUMDB|NOSUMDB|INSECURE)"
_VARIABLES = (
    r"(?i:(p?npm|bun)_config_(@.+:)?registry)|YARN_(REGISTRY|NPM_REGISTRY_SERVER)"
    r"|COREPACK_(NPM_REGISTRY|INTEGRITY_KEYS)|(PIP|UV)_(EXTRA_)?INDEX_URL|PIP_TRUSTED_HOST"
    rf"|UV_(DEFAULT_INDEX|INDEX|INDEX_STRATEGY|PYTHON_INSTALL_MIRROR)|{_GO}|HEX_MIRROR"
    r"|CARGO_REGISTRIES_\w+_INDEX|RUSTUP_(DIST_SERVER|UPDATE_ROOT)|MISE_\w+_MIRROR(_URL)?"
    r"|MISE_(BACKENDS_\w+|URL_REPLACEMENTS|CONDA_CHANNEL|USE_VERSIONS_HOST)"
)
_PLACES = r"(?i:npm_config_userconfig)|(PIP|UV)_CONFIG_FILE|GOENV|CARGO_HOME|XDG_CONFIG_HOME"
_CREDENTIAL = r".*(\b_(authToken|auth|password)|npmAuth(Token|Ident))"  # of npm and Yarn
_URL = (
    r"(?P<scheme>\w+://|(?<![^\s,|])(?=[^\s/,|@]*:[^\s/,|]*@))"  # Go's may have none
    r'(?P<user>[^\s/]*@|[\w.-]+:(?!\d+\b)[^\s"]*@)?'  # a password may have a /
    r'(?P<place>[^\s,|?"]*)(?P<query>\?[^\s,|"]*)?'
)
_LONG_TOKEN = r"[0-9a-f]{32,}|(?=.*\d)(?=.*[A-Z])(?=.*[a-z])\w{16,}"
_UUID = r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# Where random text goes from one kind of character to another, as words seldom do.
_SWITCH = r"(?i:[a-z](?=\d)|\d(?=[a-z]))|[a-z](?=[A-Z](?![a-z]{2}))|[A-Z](?=[A-Z][a-z])"
_LOOPBACK = r"(?:localhost|127\.[\d.]+|\[::1\])(?::(\d+))?(?:/|$)"

Table = dict[str, Any]
Read = Callable[..., Any]  # calls a reader with its arguments; see `Session.read_once`


def _read_lines(text: str) -> Table:
    pairs = re.findall(r"""(?m)^[ \t]*"?([^\s#;="]+)"?[ \t=]+(.*?)(?:[ \t]+[#;].*)?$""", text)
    return {key: value.strip("\"' \t") for key, value in pairs}


def _write_lines(table: Table) -> str:
    return "".join(f"{key}={value}\n" for key, value in table.items())


def _write_yarnrc(table: Table) -> str:
    return "".join(f"{toml.inline(key)} {toml.inline(value)}\n" for key, value in table.items())


def _read_ini(text: str) -> Table:
    import configparser

    parser = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error):
        parser.read_string(text)
    return {
        name: {key.replace("_", "-"): " ".join(value.split()) for key, value in parser.items(name)}
        for name in parser.sections()
    }


def _write_ini(table: Table) -> str:
    return "".join(f"[{name}]\n{_write_lines(section)}" for name, section in table.items())


def _read_yaml(text: str) -> Table:
    return msgspec.yaml.decode(text, type=Table)


def _write_yaml(table: Table) -> str:
    return msgspec.yaml.encode(table).decode()


def _read_maven(text: str) -> Table:
    from xml.etree import ElementTree

    mirrors = ElementTree.fromstring(text).iterfind("{*}mirrors/{*}mirror")
    keys = ("id", "mirrorOf", "url")
    return {"mirror": [{k: m.findtext(f"{{*}}{k}", "").strip() for k in keys} for m in mirrors]}


def _write_maven(table: Table) -> str:
    from html import escape

    mirrors = (
        "".join(f"<{key}>{escape(value)}</{key}>" for key, value in mirror.items())
        for mirror in table["mirror"]
    )
    listed = "".join(f"<mirror>{each}</mirror>" for each in mirrors)
    return f"<settings><mirrors>{listed}</mirrors></settings>\n"


class _File(NamedTuple):
    target: str  # in the home folder, inside and on the host
    sources: tuple[str, ...]  # its other places on the host. A later one wins
    keys: str  # the dotted keys that come in
    variable: str  # which can bring in a URL that has a token
    read: Callable[[str], Table] = _read_lines
    write: Callable[[Table], str] = _write_lines


def _in_config(name: str) -> tuple[str, str]:
    return f"~/Library/Application Support/{name}", f"$XDG_CONFIG_HOME/{name}"


_PNPM = [
    f"{folder}/pnpm/{name}"
    for folder in ("~/.config", "~/Library/Preferences")
    for name in ("rc", "auth.ini")
]
_NPM = _File(
    ".npmrc",
    (*_PNPM, "$NPM_CONFIG_USERCONFIG", "$npm_config_userconfig"),
    "(@.+:)?registry|(.+:)?always-auth|.+:username",
    "NPM_CONFIG_REGISTRY",
)
_FILES = (
    _NPM,
    _File(".yarnrc", (), _NPM.keys, "YARN_REGISTRY", write=_write_yarnrc),
    _File(
        ".yarnrc.yml",
        (),
        r"(npmScopes\..+\.)?npmRegistryServer",
        "YARN_NPM_REGISTRY_SERVER",
        _read_yaml,
        _write_yaml,
    ),
    _File(
        ".config/pip/pip.conf",
        ("~/.pip/pip.conf", *_in_config("pip/pip.conf"), "$PIP_CONFIG_FILE"),
        r"\w+\.((extra-)?index-url|trusted-host)",
        "PIP_INDEX_URL",
        _read_ini,
        _write_ini,
    ),
    _File(
        ".config/uv/uv.toml",
        ("$XDG_CONFIG_HOME/uv/uv.toml", "$UV_CONFIG_FILE"),
        r"(pip\.)?((extra-)?index-url|index-strategy)|index\.(name|url|default|explicit)",
        "UV_DEFAULT_INDEX",
        msgspec.toml.decode,
        toml.dumps,
    ),
    _File(".config/go/env", (*_in_config("go/env"), "$GOENV"), _GO, "GOPROXY"),
    _File(
        ".cargo/config.toml",
        ("~/.cargo/config", "$CARGO_HOME/config.toml"),
        r"source\..+\.(registry|replace-with)|registries\..+\.index",
        "CARGO_REGISTRIES_<NAME>_INDEX",
        msgspec.toml.decode,
        toml.dumps,
    ),
    _File(
        ".m2/settings.xml", (), r"mirror\..+", "a variable of your own", _read_maven, _write_maven
    ),
)


class Found(NamedTuple):
    script: str  # for the stdin of `sh` inside: it writes the files. Empty if there is nothing
    exports: str  # shell text that sets the variables
    bundle: str  # the path inside of the certificates, which `script` writes last
    notes: list[str]  # what was left out, and how to bring it in


class _Unusable(Exception):
    """A registry cannot come in. The text completes "… is left out, as"."""


def remember(session: Session) -> None:
    """Keep the variables that `up` sees, because a pane that revives the session lacks them."""
    present = {
        name: re.sub(_URL, _masked, " ".join(value.splitlines()))
        for name, value in os.environ.items()
        if value and re.fullmatch(f"{_NAMES_AUTHORITIES}|{_PLACES}|{_VARIABLES}", name)
    }
    if present:
        text = _write_lines(_remembered(session) | present)
        files.write_atomically(session.registry_variables, os.fsencode(text))


def of(session: Session, spec: Spec) -> Found:
    known = secret_store.known(session, spec)
    passed = {name: known[name] for name in spec.pass_env if name in known}
    folder = "/tmp" if support.of(spec).has_container else session.paths.data
    return find(spec, session.git_config | _remembered(session), passed, folder, session.read_once)


def find(
    spec: Spec, host: Mapping[str, str], passed: Mapping[str, str], folder: str, read: Read = call
) -> Found:
    """Read the host's settings. `host` has its variables and its git config, and `folder` is a
    place inside for the certificates."""
    chosen, can = _Filter(spec, passed), support.of(spec)
    env: dict[str, str] = {}
    tables: dict[_File, Table] = {}
    own = {*spec.env, *spec.late_env, *spec.pass_env}
    for name in sorted(host.keys() - own):  # the result is part of a cached image's key
        env |= chosen.table({name: host[name]}, _File(name, (), _VARIABLES, name))
    binds = (mount.in_home(str(Path.home())) for mount in spec.mounts if mount.kind == "bind")
    mounted = [mount.target for mount in binds]
    for file in _FILES:
        if not any(map(Path(Path.home(), file.target).is_relative_to, mounted)):
            tables[file] = chosen.table(read(_settings, file, _paths(file, host)), file)
    if not can.isolates:  # another machine has registries of its own
        env, tables, chosen.notes = {}, {}, {}
    texts = {file.target: file.write(table) for file, table in tables.items() if table}
    of_env = (value for name, value in env.items() if name.lower() == "npm_config_registry")
    registry = next(of_env, tables.get(_NPM, {}).get("registry", ""))
    if registry and "$" not in registry and "COREPACK_NPM_REGISTRY" not in own:
        env.setdefault("COREPACK_NPM_REGISTRY", registry.rstrip("/"))  # it reads no .npmrc
    # These variables replace a tool's public roots, and an image may have none to add.
    if trusted := certificates(chosen.authorities, read):
        trusted = certificates([*chosen.authorities, *_SYSTEM_ROOTS], read)
    bundle = f"{folder}/.spwn-env-{files.digest(trusted, *texts.values())}.pem"
    env |= {name: bundle for name in _TRUST if trusted and name not in own}
    script = scripts.assignments(
        bundle=bundle,
        trusted=trusted,
        roots=" ".join(_SYSTEM_ROOTS),
        has_container="yes" if can.has_container else "",
    )
    script += join(["set", "--", *(word for pair in texts.items() for word in pair)])
    script = f"{script}\n{scripts.source('inside/registries.sh')}" if trusted or texts else ""
    return Found(script, f"{scripts.exports(env)}\n" if env else "", bundle, list(chosen.notes))


def npm_settings(host: Mapping[str, str]) -> dict[str, str]:
    """Return the host's settings for npm, with their credentials."""
    named = ((re.match("(?i)npm_config_(.+)", name), value) for name, value in host.items())
    of_env = {m[1].lower() if m[1].isupper() else m[1]: value for m, value in named if m and value}
    return _settings(_NPM, _paths(_NPM, host)) | of_env


def certificates(paths: Iterable[str], read: Read = call) -> str:
    """Return the certificates in these files and folders, and nothing else of them."""
    bodies = dict.fromkeys(body for path in paths if path for body in read(_bodies, path))
    return "".join(f"-----BEGIN CERTIFICATE-----\n{b}\n-----END CERTIFICATE-----\n" for b in bodies)


def _bodies(written: str) -> list[str]:
    found: list[str] = []
    path = Path(os.path.expanduser(written))
    for file in filter(os.path.isfile, [path, *sorted(path.glob("*"))]):
        with suppress(OSError):
            text = file.read_bytes().decode(errors="replace")
            found += re.findall(r"-----BEGIN CERTIFICATE-----([\w+/=\s]+)-----END", text)
    return ["\n".join(body.split()) for body in found]


def _remembered(session: Session) -> dict[str, str]:
    with suppress(FileNotFoundError):
        stored = os.fsdecode(session.registry_variables.read_bytes())
        return dict(re.findall(r"(?m)^(.+?)=(.*)$", stored))
    return {}


def _paths(file: _File, host: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(
        re.sub(r"^\$(\w+)", lambda match: host.get(match[1]) or "/dev/null", source)
        for source in (f"~/{file.target}", *file.sources)
    )


def _settings(file: _File, paths: Iterable[str]) -> Table:
    table: Table = {}
    for path in paths:
        with suppress(UsageError, msgspec.MsgspecError, SyntaxError):  # its own tool reports it
            for key, value in file.read(reading.read_text(Path(path).expanduser())).items():
                are_tables = isinstance(value, dict) and isinstance(table.get(key), dict)
                table[key] = table[key] | value if are_tables else value
    return table


def _without_tokens(place: str) -> str:
    """Mask the tokens that some registries take as a part of the path."""
    host, *parts = place.split("/")
    return "/".join([host, *("0" * 32 if _is_token(part, place) else part for part in parts)])


def _is_token(part: str, place: str) -> bool:
    if re.search(_UUID, part):
        return "/_packaging/" not in place  # Azure Artifacts names projects and feeds by UUIDs
    part = re.sub("%[0-9A-F]{2}", "-", part)
    is_random = len(part) >= 16 and len(re.findall(_SWITCH, part)) >= 4
    return is_random or bool(re.fullmatch(_LONG_TOKEN, part))


def _masked(url: re.Match[str]) -> str:
    """Replace each credential in a URL by a placeholder that still looks like one."""
    place = _without_tokens(url["place"])
    return f"{url['scheme']}{':@' * bool(url['user'])}{place}{'?' * bool(url['query'])}"


class _Filter:
    """Picks the settings that come in, and collects the paths of certificates on the way."""

    def __init__(self, spec: Spec, passed: Mapping[str, str]) -> None:
        self._spec, self._passed = spec, passed
        self.authorities: list[str] = []
        self.notes: dict[str, None] = {}  # in order, each once

    def table(self, table: Table, file: _File) -> Table:
        picked = {}
        for key, value in table.items():
            try:
                picked[key] = self._pick(value, str(key), file)
            except _Unusable as why:
                self.notes[f"a registry in the host's {file.target} is left out, as {why}"] = None
        return {key: value for key, value in picked.items() if value is not None}

    def _pick(self, value: Any, key: str, file: _File) -> Any:
        if isinstance(value, dict):
            inner = {name: self._pick(each, f"{key}.{name}", file) for name, each in value.items()}
            return {name: each for name, each in inner.items() if each is not None} or None
        if isinstance(value, list):
            items = (self._pick(each, key, file) for each in value)
            return [each for each in items if each is not None] or None
        if re.fullmatch(_NAMES_AUTHORITIES, key):
            self.authorities += (str(value), *str(value).split(":"))
        elif re.fullmatch(_CREDENTIAL, key):
            return self._reference(str(value), file)
        elif re.fullmatch(file.keys, key) and isinstance(value, str):
            value = re.sub(_URL, lambda url: self._url(url, file), value)
            if unset := set(re.findall(r"\$\{(?:env\.)?(\w+)", value)) - self._passed.keys():
                raise _Unusable(f"it reads {min(unset)}. Add that to `pass_env`")
            return value
        return value if re.fullmatch(file.keys, key) else None

    def _reference(self, value: str, file: _File) -> str | None:
        """Name the passed variable that holds a credential. npm and Yarn fill that in."""
        named = re.fullmatch(r"\$\{(\w+)[^}]*\}", value)
        for name, secret in self._passed.items():
            if value == secret or (named and named[1] == name):
                return f"${{{name}}}"
        remedy = f'add pass_env = ["{named[1] if named else "NPM_TOKEN"}"]'
        self._note_token(file, remedy if named else f"export it as NPM_TOKEN, and {remedy}")
        return None

    def _url(self, url: re.Match[str], file: _File) -> str:
        spec, place = self._spec, url["place"]
        remedy = f"pass the whole URL in {file.variable}, by `pass_env`"
        host, local = re.split("[:/]", place)[0], re.match(_LOOPBACK, place)
        if url["scheme"] == "file://":
            raise _Unusable("it is a folder")
        if any(_is_token(part, place) for part in place.split("/")[1:]):
            raise _Unusable(f"its path seems to hold a token. To use it, {remedy}")
        if local and support.of(spec).has_container:
            if (port := int(local[1] or 80)) not in spec.access.ports:
                raise _Unusable(f"it is on localhost. To use it, add ports = [{port}] to [access]")
        elif spec.allow is not None and not any(fnmatch(host, each) for each in spec.allow):
            raise _Unusable(f'`network.allow` lacks "{host}"')
        if (url["user"] or url["query"]) and file.variable not in self._passed:
            self._note_token(file, remedy)
        return url["scheme"] + place

    def _note_token(self, file: _File, remedy: str) -> None:
        self.notes[f"a token in the host's {file.target} stays there. To use it, {remedy}"] = None
