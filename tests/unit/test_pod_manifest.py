import pytest
from msgspec.structs import replace

from spwn_env.errors import UsageError
from spwn_env.model.plan import outline
from spwn_env.model.spec import Build, Cache, Features, Kubernetes, Limits, Mount, Services, Spec
from spwn_env.providers import kubernetes, support

SPEC = Spec(provider="kubernetes", image="debian:12")


def require(spec):
    support.require(spec)
    kubernetes.require_possible(spec)


def pod_of(spec=SPEC, **labels):
    return kubernetes.pod_manifest(
        "name", outline(spec, kubernetes.pod_paths("/a $(b)/c")), labels, {}
    )


@pytest.mark.parametrize(
    ("change", "cause", "remedy"),
    [
        ({"image": None}, "`image`", "push it"),
        ({"image": None, "build": Build("Dockerfile", ".")}, "`dockerfile`", "push it"),
        ({"features": Features({"node": {}})}, "features", "push it"),
        ({"services": Services(("compose.yaml",))}, "`services`", "Deploy them"),
        ({"allow": ()}, "`network.allow`", "NetworkPolicy"),
        ({"limits": Limits(pids=9)}, "`limits.pids`", "podPidsLimit"),
        ({"sandbox": True}, "`local.sandbox`", "Take it out"),
        ({"mounts": (Mount("/a", "/a"),)}, "`mounts`", "`copy`"),
        ({"run_args": ("--network=none",)}, "--network=none", "runArgs"),
    ],
)
def test_what_a_pod_cannot_honour_is_refused_with_a_remedy(change, cause, remedy):
    with pytest.raises(UsageError) as refusal:
        require(replace(SPEC, **change))
    assert cause in refusal.value.cause and remedy in refusal.value.remedy


def test_what_a_pod_does_without_is_named():
    spec = replace(SPEC, user="root", cache=Cache(("lock",)), run_args=("--shm-size=1g",))
    require(spec)
    said = "\n".join([*support.warnings(spec), *kubernetes.warnings(spec)])
    assert all(key in said for key in ("`user`", "`setup.inputs`", "`runArgs`"))
    assert pod_of(spec)["spec"]["securityContext"]["runAsUser"] == 1000
    assert not list(kubernetes.warnings(SPEC))


def test_a_disk_and_a_platform_are_asked_for():
    pod = pod_of(replace(SPEC, kubernetes=Kubernetes(disk=1 << 30), platform="linux/arm64"))["spec"]
    asked = {"ephemeral-storage": "1073741824"}
    assert pod["containers"][0]["resources"] == {"requests": asked, "limits": asked}
    assert pod["nodeSelector"]["kubernetes.io/arch"] == "arm64"


def test_the_copy_is_mounted_at_each_path_of_a_devcontainer():
    pod = pod_of(replace(SPEC, workspace_folder="/app/", other_folders=("/src",)))
    mounts = pod["spec"]["containers"][0]["volumeMounts"]
    paths = [each["mountPath"] for each in mounts if each.get("subPath") == "work"]
    assert paths == ["/a $(b)/c", "/app", "/src"]


def test_any_id_makes_a_valid_label():
    labels = pod_of(odd="-é a/b_", long="x" * 62 + ".y")["metadata"]["labels"]
    assert labels == {"odd": "a-b", "long": "x" * 62}


def test_the_kubelet_expands_nothing_in_a_command():
    (init,) = pod_of(replace(SPEC, user="$(HOME)"))["spec"]["initContainers"]
    assert init["command"][-1] == "$$(HOME)"
