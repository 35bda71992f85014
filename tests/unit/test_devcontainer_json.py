import json
import subprocess

import msgspec
import pytest

from spwn_env import config
from spwn_env.config import variables
from spwn_env.model.spec import Build, Limits, Mount, Step

PATH = ".devcontainer/devcontainer.json"
CLEAN = """{
  "image": "base",
  "forwardPorts": [3000],
  "containerEnv": {"CITY": "Zürich", "URL": "http://a/*b*/, ]"}
}"""


def shell(line):
    return ("/bin/sh", "-c", line)


def test_the_three_places_in_their_order(checkout):
    for path in (".devcontainer/b/devcontainer.json", ".devcontainer/a/devcontainer.json"):
        checkout.write({path: json.dumps({"image": path[1:]})})
    assert checkout.spec.image == "devcontainer/a/devcontainer.json"
    assert "b/devcontainer.json: the first is used" in checkout.load().ignored[0]
    for path in (".devcontainer.json", PATH):
        assert checkout.write({path: json.dumps({"image": path[1:]})}).spec.image == path[1:]
    checkout.env_toml('devcontainer = ".devcontainer/b"')
    assert checkout.spec.image == "devcontainer/b/devcontainer.json"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("// one\n" + CLEAN).replace("\n", "\r\n").encode(),
        CLEAN.replace("[3000]", '[3000, /* a "quote\n */ ] // {\n').encode() + b"// end",
        CLEAN.replace("}\n}", "},\n// last\n}").encode(),
        CLEAN.replace("3000", '" 3000"').replace('"base"', '"base "').encode(),
        CLEAN.replace("  ", "\u00a0\t").encode(),
    ],
    ids=["bom", "utf-16", "crlf", "comments", "last comma", "quoted and spaced", "pasted spaces"],
)
def test_a_file_means_the_same_however_it_was_saved(checkout, saved):
    clean = checkout.write({PATH: CLEAN}).spec
    (checkout.worktree / PATH).write_bytes(saved)
    assert checkout.spec == clean
    assert clean.env == {"CITY": "Zürich", "URL": "http://a/*b*/, ]"}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('/*\n\n*/{"image": "a"\n"b": 1}', "line 4: Expecting ',' delimiter"),
        ('{\n"image": "a"\n', "line 2: the file ends too soon"),
        ("", "line 1: the file ends too soon"),
        ("{}\n/* a", "line 2: this comment never ends"),
        ("[]", "one JSON object"),
        ('{\n"forwardPorts": ["web"]}', "line 2: `forwardPorts` must be a whole number"),
        ('{"postCreateCommand": 1}', "a string, an array of strings, or an object"),
        ('{"containerEnv": ["A=1"]}', "must be a table"),
        ('{"mounts": ["source=a"]}', "an absolute target"),
        ('{"runArgs": ["--rm=true", "ubuntu"]}', "'ubuntu' where a flag"),
        ('{"dockerComposeFile": "c.yaml"}', "`service` must name"),
        pytest.param("[" * 99999, "nested deeper than 64", id="deep"),
        pytest.param("/*" * 400_000, "", id="endless comments"),
        pytest.param(" " * 1_100_000, "over 1 MB", id="large"),
    ],
)
def test_a_bad_file_gets_its_name_line_and_cause(checkout, text, said):
    error = checkout.write({PATH: text}).error
    assert error.startswith(f"{checkout.worktree}/{PATH}")
    assert said in error


def test_builds_are_relative_to_the_file(checkout):
    folder = f"{checkout.worktree}/.devcontainer"
    legacy = checkout.devcontainer(dockerFile="Dockerfile", context="..").spec
    assert (legacy.image, legacy.build) == (
        None,
        Build(f"{folder}/Dockerfile", f"{checkout.worktree}"),
    )
    build = {"dockerfile": "Dockerfile", "args": {"V": 3, "T": "${localEnv:T}"}, "target": "dev"}
    spec = checkout.devcontainer(build=build).spec
    assert spec.build == Build(
        f"{folder}/Dockerfile", folder, {"V": "3", "T": "${localEnv:T}"}, "dev"
    )
    assert spec.host_names == ("T",)


def test_commands_in_their_three_forms(checkout):
    spec = (
        checkout.env_toml('setup.run = "last"')
        .devcontainer(
            initializeCommand="host",
            onCreateCommand=["ls", "a b", "${containerWorkspaceFolder}"],
            updateContentCommand="",
            postStartCommand={"one": "a && b", "two": ["c"]},
        )
        .spec
    )
    assert spec.steps == (
        Step("initialize", "initializeCommand", (shell("host"),)),
        Step(
            "on_create", "onCreateCommand", (("ls", "a b", "/workspaces/one"),), "/workspaces/one"
        ),
        Step("post_start", "postStartCommand", (shell("a && b"), ("c",)), "/workspaces/one"),
        Step("post_create", "setup", (shell("last"),)),
    )


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("${localEnv:UNSET:https://a.invalid/x}", "https://a.invalid/x"),
        ("${localEnv:EMPTY:default}", ""),
        ("${localEnv:UNSET:-d}", "-d"),
        ("<${env:UNSET}>", "<>"),
        ("${HOME} $SET ${localEnv}", "${HOME} $SET ${localEnv}"),
        ("${localEnv:SET}", "it's ${localEnv:EMPTY}"),
        ('"${localEnv:UNSET:$(id) `id` \\ "}', '"$(id) `id` \\ "'),
    ],
)
def test_variables_are_filled_in_once_by_us_or_by_a_shell(text, expanded):
    host = {"EMPTY": "", "SET": "it's ${localEnv:EMPTY}"}
    assert variables.expand(text, host, {}) == expanded
    argv = ["/bin/sh", "-c", f"printf %s {variables.as_shell_word(text)}"]
    assert subprocess.run(argv, env=host, capture_output=True, text=True).stdout == expanded


def test_remote_env_builds_on_container_env_and_yields_to_env_toml(checkout):
    spec = (
        checkout.env_toml('env.MINE = "toml"')
        .devcontainer(
            containerEnv={"A": "a", "GONE": "x", "MINE": "${localEnv:X}"},
            remoteEnv={"A": "${containerEnv:A}b", "PATH": "${containerEnv:PATH}:/b", "GONE": None},
        )
        .spec
    )
    assert spec.env == {"A": "ab", "MINE": "toml"}
    assert spec.late_env == {"PATH": "${containerEnv:PATH}:/b"}


def test_the_spec_holds_no_value_of_the_host_or_of_an_env_file(checkout, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret-host")
    use = "${localEnv:TOKEN}"
    spec = (
        checkout.write({"dev.env": "KEY=s3cret-file\n"})
        .devcontainer(
            build={"dockerfile": "Dockerfile", "args": {"A": use}},
            features={"./f": {"token": use}},
            containerEnv={"B": use},
            runArgs=["-e", f"C={use}", "--env=TOKEN", "--env-file", "dev.env"],
            initializeCommand=f"echo {use}",
            postCreateCommand=["echo", use],
        )
        .spec
    )
    assert b"s3cret" not in msgspec.json.encode(spec)
    host = {"TOKEN": "s3cret-host", **variables.file_values(spec.env_files)}
    inside = {name: variables.expand(text, host, {}) for name, text in spec.late_env.items()}
    assert (inside["C"], inside["TOKEN"], inside["KEY"]) == ("s3cret-host",) * 2 + ("s3cret-file",)
    for step, env in zip(spec.steps, (None, inside), strict=True):
        assert (
            subprocess.run(step.commands[0], env=env, capture_output=True).stdout
            == b"s3cret-host\n"
        )


@pytest.mark.parametrize(
    "saved",
    ["\ufeffA=é 1\nB=2", "A=é 1\r\nB=2\r\n", " A = \"é 1\" \n\n# note\nexport B='2' # two\n"],
    ids=["bom", "crlf", "quotes and spaces"],
)
def test_an_env_file_means_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "env").write_bytes(saved.encode())
    assert variables.read_file(tmp_path / "env") == {"A": "é 1", "B": "2"}


def test_a_bad_env_file_gets_its_line_and_not_its_content(checkout):
    checkout.write({"dev.env": "A=1\n\nB s3cret\n"}).devcontainer(runArgs=["--env-file=dev.env"])
    assert checkout.error.startswith(
        f"{checkout.worktree}/dev.env, line 3: this is not NAME=value."
    )


def test_run_args_become_settings_where_they_can(checkout):
    loaded = checkout.devcontainer(
        runArgs=[
            *("-it", "--rm", "--name", "fixed", "-u", "dev:staff", "-m4g", "--cpus=2"),
            *("-p", "127.0.0.1:80:8080", "--shm-size 1g", "-v", "cache:/cache:ro", "--tmpfs", "/t"),
        ],
        appPort="9000:9001",
    ).load()
    spec = loaded.spec
    assert (spec.user, spec.ports, spec.limits) == ("dev", (8080, 9001), Limits(4 << 30, 2))
    assert spec.run_args == ("--shm-size=1g",)
    assert spec.mounts == (Mount("cache", "/cache", True, "volume"), Mount("", "/t", kind="tmpfs"))
    assert "runArgs --name: spwn-env decides this for each session" in loaded.ignored


@pytest.mark.parametrize(
    ("properties", "second_path"),
    [
        ({}, "/workspaces/one"),
        ({"workspaceFolder": "/workspaces/app/web"}, "/workspaces/app"),
        ({"workspaceFolder": "/code"}, "/code"),
        ({"workspaceFolder": "${localWorkspaceFolder}"}, None),
        ({"workspaceMount": "src=${localWorkspaceFolder},dst=/w,type=bind"}, "/w"),
        (
            {
                "workspaceMount": "source=${localWorkspaceFolder}/..,target=/all,type=bind",
                "workspaceFolder": "/all/app",
            },
            "/all/app",
        ),
    ],
)
def test_the_workspace_folder_is_a_second_path_and_no_mount(checkout, properties, second_path):
    spec = checkout.devcontainer(**properties).spec
    assert (spec.workspace_folder, spec.mounts, spec.asks) == (second_path, (), ())


def test_a_volume_named_after_the_workspace_is_the_sessions_own(checkout):
    mount = "source=${localWorkspaceFolderBasename}-venv,target=${containerWorkspaceFolder}/.venv"
    spec = checkout.devcontainer(mounts=[mount]).spec
    assert spec.mounts == (Mount("one-venv", f"{checkout.worktree}/.venv", False, "volume", True),)
    assert spec.asks == ()


def test_what_has_no_effect_is_listed_and_a_typo_is_warned_of(checkout):
    loaded = checkout.devcontainer(customizations={}, postCreateComand="make").load()
    assert [line.split(":")[0] for line in loaded.ignored] == ["customizations", "postCreateComand"]
    assert loaded.warnings == ("postCreateComand is ignored: it has no meaning here.",)


def test_with_no_container_only_the_variables_apply(checkout):
    checkout.devcontainer(containerEnv={"A": "1"}, postCreateCommand="rm -r ~/.cache")
    loaded = checkout.load(provider="local")
    assert (loaded.spec.env, loaded.spec.steps, loaded.spec.image) == ({"A": "1"}, (), None)
    assert "postCreateCommand is ignored: the local provider has no container." in loaded.warnings


def test_the_images_label_goes_under_the_file(checkout):
    spec = checkout.devcontainer(remoteEnv={"A": "file"}, postCreateCommand="file").spec
    label = [
        {"remoteUser": "dev", "remoteEnv": {"A": "image", "B": "image"}, "forwardPorts": [80]},
        {"id": "dind", "privileged": True, "entrypoint": "/init.sh", "containerUser": "root"},
        {"id": "tool", "postCreateCommand": "tool", "containerEnv": {"PATH": "/t:${PATH}"}},
        {
            "mounts": [{"source": "d-${devcontainerId}", "target": "/d"}],
            "postCreateCommand": "file",
        },
    ]
    merged = config.with_image_metadata(spec, checkout.repo, json.dumps(label))
    assert (merged.user, merged.env, merged.ports) == ("dev", {"A": "file", "B": "image"}, (80,))
    assert [step.name for step in merged.steps] == [
        "postCreateCommand of tool",
        "postCreateCommand",
    ]
    assert (merged.entrypoints, merged.mounts[0].private) == (("/init.sh",), True)
    assert merged.asks == ("let the image start the container with --privileged",)


def test_loose_forms_from_real_files_are_read(checkout):
    loaded = checkout.devcontainer(
        features=[],
        forwardPorts=["80:8080", "localhost:81", "90-91"],
        runArgs=["--init", "${localEnv:UNSET:--shm-size=1g}", "${localEnv:UNSET}", "-e", "a b=1"],
        mounts=["source=/a,target=${containerEnv:HOME}/a,type=bind"],
    ).load()
    spec = loaded.spec
    assert (spec.ports, spec.run_args) == ((8080, 81, 90, 91), ("--shm-size=1g",))
    assert (spec.env, spec.mounts, len(loaded.warnings)) == ({}, (), 2)


def test_an_env_file_of_run_args_is_read_as_docker_does(checkout):
    checkout.write({".env": 'log.level=debug\nA=red #5\n  B="x y"\n# C=1\nexport D = "d"\n'})
    spec = checkout.devcontainer(runArgs=["--env-file=.env"]).spec
    host = variables.file_values(spec.env_files)
    inside = {name: variables.expand(text, host, {}) for name, text in spec.late_env.items()}
    assert inside == {"log.level": "debug", "A": "red #5", "B": '"x y"', "D": "d"}
