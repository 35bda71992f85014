"""The host's registries and certificates, as the script inside writes them."""

import configparser
import os
import subprocess
import tomllib
from pathlib import Path
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest
import yaml

from spwn_env.config import registries
from spwn_env.model.session import Session
from spwn_env.model.spec import Access, Mount, Spec
from spwn_env.providers.docker.user_image import Installer
from tests.support.user import write

SECRET = "s3cret"
URL = "https://mirror.example/all/"
WITH_TOKEN = f"https://me:{SECRET}@mirror.example/all/"


def pem(body, kind="CERTIFICATE"):
    return f"-----BEGIN {kind}-----\n{body}\n-----END {kind}-----\n"


class Inside:
    def __init__(self, home, host=None, passed=None, image_env=None, **spec):
        self.home = home / "inside"
        self.home.mkdir(exist_ok=True)
        # A sandbox, so that the script leaves this machine's own store alone.
        spec = Spec(provider="local", sandbox=True, pass_env=tuple(passed or ()), **spec)
        self.found = registries.find(spec, host or {}, passed or {}, str(self.home))
        assert SECRET not in repr(self.found)
        self.notes = "\n".join(self.found.notes)
        printed = subprocess.run(
            ["sh"],
            input=f"({self.found.script}\n:)\n{self.found.exports}env",
            env={"HOME": str(self.home), "PATH": os.environ["PATH"], **(image_env or {})},
            capture_output=True,
            text=True,
            check=True,
        )
        self.env = dict(line.split("=", 1) for line in printed.stdout.splitlines())

    def __getitem__(self, name):
        return (self.home / name).read_text()


def test_an_ordinary_machine_adds_nothing(home):
    write(home, {".npmrc": "fund=false\n", ".cargo/config.toml": "not toml ["})
    write(home, {".yarnrc.yml": "a: [", ".m2/settings.xml": "<settings>"})
    found = Inside(home, {"SSL_CERT_FILE": str(home / "missing"), "PIP_CERT": ""}).found
    assert (found.script, found.exports, found.notes) == ("", "", [])


@pytest.mark.parametrize(
    ("host", "contents"),
    [
        *(({name: "~/ca/a.pem"}, {}) for name in ("NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE")),
        ({"SSL_CERT_DIR": "/missing:~/ca"}, {}),
        ({"http.https://git.example.sslcainfo": "~/ca/a.pem"}, {}),
        ({}, {".npmrc": "cafile=~/ca/a.pem"}),
        ({}, {".pip/pip.conf": "[global]\ncert = ~/ca/a.pem"}),
        ({}, {".cargo/config.toml": "http.cainfo = '~/ca/a.pem'"}),
    ],
)
def test_certificates_come_with_the_images_and_without_a_key(home, host, contents):
    text = pem(SECRET, "PRIVATE KEY") + pem("Y29tcGFueQ==")
    write(home, {"ca/a.pem": "\ufeff" + text.replace("\n", "\r\n"), "own": pem("b3du"), **contents})
    env = Inside(home, host, image_env={"SSL_CERT_FILE": str(home / "own")}).env
    (bundle,) = {env[name] for name in ("SSL_CERT_FILE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS")}
    assert pem("Y29tcGFueQ==") in Path(bundle).read_text()
    assert pem("b3du") in Path(bundle).read_text()


def test_the_order_of_the_hosts_variables_changes_nothing(home):
    host = {"GOPROXY": "https://go.test", "PIP_INDEX_URL": "https://pip.test"}
    exports = Inside(home, host).found.exports
    assert "go.test" in exports
    assert Inside(home, dict(reversed(host.items()))).found.exports == exports


def test_each_tool_gets_its_registry_and_no_token(home):
    mirror = f"<mirror><id>m</id><mirrorOf>*</mirrorOf><url>{URL}</url></mirror>"
    contents = {
        ".npmrc": f'\ufeffregistry = "{URL}" ; ours\r\n@a:registry={WITH_TOKEN}\r\nprefix=/x\r\n'
        f"//mirror.example/:_authToken={SECRET}\r\n_auth={SECRET}\r\n",
        ".yarnrc": f'"@a:registry" "{URL}"\n',
        ".yarnrc.yml": f"npmScopes:\n  a: {{npmRegistryServer: '{URL}', npmAuthToken: {SECRET}}}",
        ".pip/pip.conf": f"[global]\nindex_url = {WITH_TOKEN}\n"
        f"extra-index-url =\n  {URL}?token={SECRET}\n  https://me:a/{SECRET}@mirror.example/all/\n",
        ".config/uv/uv.toml": f"[[index]]\nurl = '{WITH_TOKEN}'\ndefault = true",
        "Library/Application Support/go/env": f"GOPROXY={URL},{WITH_TOKEN}|direct\nGOBIN=/x",
        ".cargo/config.toml": "[source.crates-io]\nreplace-with = 'a'\n"
        f"[registries.a]\nindex = 'sparse+{URL}'\ntoken = '{SECRET}'",
        ".m2/settings.xml": f"<settings xmlns='urn:m'><mirrors>{mirror}</mirrors>"
        f"<servers><server><password>{SECRET}</password></server></servers></settings>",
    }
    write(home, contents)
    inside = Inside(home, {"UV_INDEX": f"a={WITH_TOKEN}", "UV_INDEX_A_PASSWORD": SECRET})
    assert inside[".npmrc"].splitlines()[1:-2] == [f"registry={URL}", f"@a:registry={URL}"]
    assert f'"@a:registry" "{URL}"' in inside[".yarnrc"]
    assert yaml.safe_load(inside[".yarnrc.yml"]) == {"npmScopes": {"a": {"npmRegistryServer": URL}}}
    (pip := configparser.ConfigParser()).read_string(inside[".config/pip/pip.conf"])
    assert pip["global"] == {"index-url": URL, "extra-index-url": f"{URL} {URL}"}
    assert tomllib.loads(inside[".config/uv/uv.toml"]) == {"index": [{"url": URL, "default": True}]}
    assert f"\nGOPROXY={URL},{URL}|direct\n#" in inside[".config/go/env"]
    assert tomllib.loads(inside[".cargo/config.toml"]) == {
        "source": {"crates-io": {"replace-with": "a"}},
        "registries": {"a": {"index": f"sparse+{URL}"}},
    }
    assert ElementTree.fromstring(inside[".m2/settings.xml"]).findtext("*/mirror/url") == URL
    assert (inside.env["UV_INDEX"], inside.env["COREPACK_NPM_REGISTRY"]) == (f"a={URL}", URL[:-1])
    assert 'pass_env = ["NPM_TOKEN"]' in inside.notes and "PIP_INDEX_URL" in inside.notes


@pytest.mark.parametrize("written", [SECRET, "${WORK_TOKEN}"])
def test_npm_reads_a_passed_token_from_its_variable(home, written):
    write(home, {".npmrc": f"//mirror.example/:_authToken={written}"})
    assert "pass_env" in Inside(home).notes
    inside = Inside(home, passed={"WORK_TOKEN": SECRET})
    assert "//mirror.example/:_authToken=${WORK_TOKEN}\n" in inside[".npmrc"] and not inside.notes


@pytest.mark.parametrize(
    ("url", "spec", "remedy"),
    [
        (f"https://mirror.example/Ab12{SECRET}Cd34Ef56/", Spec(), "pass_env"),
        ("${WORK_REGISTRY}", Spec(), "WORK_REGISTRY"),
        ("http://localhost:4873", Spec(), "ports = [4873]"),
        ("https://other.example", Spec(allow=("mirror.example",)), "network.allow"),
    ],
)
def test_a_registry_that_cannot_work_is_named_and_the_others_come(home, url, spec, remedy):
    write(home, {".npmrc": f"@a:registry={url}\nregistry={URL}"})
    found = registries.find(spec, {}, {}, "/tmp")
    assert f"registry={URL}" in found.script and "@a:" not in found.script
    assert remedy in found.notes[0] and SECRET not in repr(found)


@pytest.mark.parametrize(
    "token",
    [
        "3f2b8c1e-9d4a-4e7b-a6c5-0d1e2f3a4b5c",
        "ab-3F2B8C1E-9D4A-4E7B-A6C5-0D1E2F3A4B5C",
        "Ab12-Cd34-Ef56-Gh78",
        "xk4q9-m2vt7-p8zr3-w5hn6",
        "pat-xQzT_wLmKpR-vNbYs8Hd",
        "eyJhbGc.eyJzdWIi0x.SflK-xw9J%3D",
        f"Ab12Cd34Ef56Gh78/{'a1' * 16}",
    ],
)
def test_a_token_in_a_path_is_neither_stored_nor_sent(home, monkeypatch, token):
    url = f"https://mirror.example/{token}/simple"
    monkeypatch.setenv("PIP_INDEX_URL", url)
    write(home, {".npmrc": f"registry={url}"})
    session = Mock(registry_variables=home / "remembered")
    registries.remember(session)
    name, _, stored = session.registry_variables.read_text().strip().partition("=")
    found = registries.find(Spec(), {name: stored}, {}, "/tmp")
    assert not any(part in stored + repr(found) for part in token.split("/"))
    assert "mirror.example" not in found.script + found.exports
    assert ["seems to hold a token" in note for note in found.notes] == [True, True]


@pytest.mark.parametrize(
    "path",
    [
        "artifactory/api/npm/npm-virtual-release-2024",
        "My-Team-Feed-2024/PyPI-Remote-Cache",
        "My%20Own%20Team%20Web%20Project/pypi-cu118-py3-x86_64",
        "org/3f2b8c1e-9d4a-4e7b-a6c5-0d1e2f3a4b5c/_packaging/feed/npm/registry",
    ],
)
def test_a_long_name_in_a_path_is_no_token(home, path):
    url = f"https://a1b2c3d4e5f6-mirror.example/{path}/"
    assert Inside(home, {"PIP_INDEX_URL": url}).env["PIP_INDEX_URL"] == url


def test_a_command_reads_the_hosts_files_once(home):
    def found_by(session, **spec):
        session.git_settings = []
        return registries.of(session, Spec(**spec)).script

    write(home, {".npmrc": f"registry={URL}\ncafile=~/ca.pem", "ca.pem": pem("Former")})
    session = Session.named("one")
    first = found_by(session)
    write(home, {".npmrc": f"registry={URL}new\ncafile=~/ca.pem", "ca.pem": pem("Renewed")})
    assert "Former" in first and found_by(session.draft(None), tools=("uv",)) == first
    later = found_by(Session.named("one"))
    assert f"{URL}new" in later and "Renewed" in later


def test_a_token_in_a_url_in_json_stays_out(home):
    host = {"MISE_URL_REPLACEMENTS": f'{{"https://a.example":"{WITH_TOKEN}"}}'}
    assert Inside(home, host).env["MISE_URL_REPLACEMENTS"] == f'{{"https://a.example":"{URL}"}}'


def test_a_password_in_a_url_with_no_scheme_stays_out(home, monkeypatch):
    monkeypatch.setenv("GOPROXY", f"me:{SECRET}@mirror.example/all,direct")
    session = Mock(registry_variables=home / "remembered", git_config={})
    registries.remember(session)
    name, _, stored = session.registry_variables.read_text().strip().partition("=")
    assert SECRET not in stored
    inside = Inside(home, {name: stored})
    assert inside.env["GOPROXY"] == "mirror.example/all,direct" and "pass_env" in inside.notes


def test_a_scopes_variable_is_not_taken_for_a_package(home, monkeypatch):
    found = registries.find(Spec(), {"npm_config_@a:registry": URL}, {}, "/tmp")
    monkeypatch.setattr(registries, "of", lambda *_: found)
    monkeypatch.setattr("spwn_env.scripts.source", lambda _: 'echo "$@"')
    target = Mock()
    Installer(target, Spec()).try_packages(["zip"])
    command = target.engine.stream.call_args.args[0]
    assert subprocess.check_output(command[command.index("/bin/sh") :], text=True) == "zip\n"


def test_a_registry_on_a_granted_port_comes(home):
    host = {"npm_config_registry": "http://localhost:4873"}
    found = registries.find(Spec(access=Access(ports=(4873,))), host, {}, "/tmp")
    assert "npm_config_registry=http://localhost:4873" in found.exports


def test_the_configs_and_the_images_own_settings_win(home):
    write(home, {".npmrc": f"registry={URL}", ".config/go/env": f"GOPROXY={URL}"})
    write(home, {"inside/.npmrc": "prefix=/own\n", "inside/.config/go/env": "GOPROXY=off\n"})
    Inside(home)
    inside = Inside(home, {"PIP_INDEX_URL": URL}, env={"PIP_INDEX_URL": "own"})
    assert inside[".npmrc"].count(URL) == 1 and inside[".npmrc"].endswith("prefix=/own\n")
    assert inside[".config/go/env"] == "GOPROXY=off\n" and "PIP_INDEX_URL" not in inside.env
    mount = Mount(str(home / ".npmrc"), "~/.npmrc")
    assert f"registry={URL}" not in Inside(home, mounts=(mount,)).found.script


def test_another_machine_keeps_its_own_registries(home):
    write(home, {".npmrc": f"registry={URL}"})
    found = registries.find(Spec(provider="ssh"), {"GOPROXY": URL}, {}, "/tmp")
    assert (found.script, found.exports) == ("", "")
