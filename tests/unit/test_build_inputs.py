import pytest

from spwn_env.model.spec import Build
from spwn_env.providers.docker.build import Dockerfile, digest_files
from tests.support.user import write

FILES = ("a.txt", "b.lock", "src/c.py", "src/deep/d.log", "src/deep/keep.log", ".git/HEAD")
ALL = set(FILES[:-1])


@pytest.mark.parametrize(
    ("instructions", "ignore", "read"),
    [
        ("RUN make\nCOPY --from=other /a.txt /", "", set()),
        ("copy --chown=1 a.txt \\\n# note\n  *.lock /to/", "", {"a.txt", "b.lock"}),
        ('ADD ["/src/deep", "/to dir"]', "", {"src/deep/d.log", "src/deep/keep.log"}),
        ("COPY link /", "", {"a.txt"}),
        ("RUN --mount=type=bind,source=b.lock,target=/b make", "", {"b.lock"}),
        ("RUN --mount=type=cache,target=/c make", "", set()),
        ("RUN --mount=target=/all make", "", ALL),
        ("COPY $WHICH /", "", ALL),
        ("COPY . /", "*.log\n# a.txt\n", ALL),
        ("COPY . /", "**/*.log\n!**/keep.log\n/[ab].*", {"src/c.py", "src/deep/keep.log"}),
        ("COPY . /", "*\r\n!src/deep/\r\n", {"src/deep/d.log", "src/deep/keep.log"}),
    ],
)
def test_only_a_file_that_the_build_reads_changes_its_name(tmp_path, instructions, ignore, read):
    context = tmp_path / "context"
    write(tmp_path, {"Dockerfile": f"FROM base\n{instructions}\n"})
    write(context, {".dockerignore": ignore, **dict.fromkeys(FILES, "old")})
    (context / "link").symlink_to("a.txt")
    dockerfile = Dockerfile(Build(str(tmp_path / "Dockerfile"), str(context)))

    def name():
        sources = dockerfile.sources()
        return digest_files(str(context), sources, dockerfile.ignore, tmp_path / "memo")

    noticed = set()
    for path in FILES:
        before = name()
        write(context, {path: "changed"})
        noticed |= {path} if name() != before else set()
    assert noticed == read


def test_the_bases_have_their_arguments_filled_in(tmp_path):
    text = 'ARG V="1" W=c:$V\nARG B\nFROM --platform=x a:${V} AS one\nARG V=2\nFROM $B\n'
    text += "FROM $UNKNOWN\nFROM $W\nFROM ${UNKNOWN:-d:${V}}\nCOPY --from=one /a /\n"
    text += "COPY --link --from=tool /a /\nRUN --mount=from=lib,target=/l make\n"
    write(tmp_path, {"Dockerfile": text})
    dockerfile = Dockerfile(Build(str(tmp_path / "Dockerfile"), str(tmp_path)))
    assert dockerfile.bases({"B": "b"}) == ["a:1", "b", "c:1", "d:1"]
    assert dockerfile.copied_from() == ["tool", "lib"]


@pytest.mark.parametrize("way", ["contexts", "options"])
def test_what_it_reads_of_a_further_context_changes_its_name(tmp_path, way):
    write(tmp_path, {"main/Dockerfile": "FROM base\nCOPY --from=lib used /\n", "lib/used": ""})
    ways = {
        "contexts": {"lib": f"{tmp_path}/lib"},
        "options": ("--build-context", f"lib={tmp_path}/lib"),
    }
    build = Build(f"{tmp_path}/main/Dockerfile", f"{tmp_path}/main", **{way: ways[way]})
    names = []
    for edit in ({}, {"lib/unused": "new"}, {"lib/used": "new"}):
        write(tmp_path, edit)
        names.append(Dockerfile(build).content([], tmp_path / "memo"))
    assert names[0] == names[1] != names[2]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("FROM base", "FROM ours"),
        ("\ufefffrom base:latest as a\r\nRUN base\r\n", "from ours as a\nRUN base\n"),
        ("FROM --platform=$P \\\n  base AS a", "FROM --platform=$P \\\n  ours AS a"),
        ("ARG B=base\nFROM ${B}", "ARG B=base\nFROM ours"),
        ("COPY --chown=1 --from=base /a /a", "COPY --chown=1 --from=ours /a /a"),
        ("RUN --mount=from=base,dst=/a ls", "RUN --mount=from=ours,dst=/a ls"),
        ("RUN --mount=from=base,dst=/a --mount=dst=/b,from=base ls", None),
        ("FROM base2\nRUN mail --from=base\nRUN <<END\nfrom base import a\nEND\n", ""),
    ],
)
def test_a_named_image_is_replaced_wherever_the_builder_would_read_it(tmp_path, text, wanted):
    (tmp_path / "Dockerfile").write_bytes(text.encode())
    dockerfile = Dockerfile(Build(str(tmp_path / "Dockerfile"), str(tmp_path)))
    wanted = text.replace("base", "ours") if wanted is None else wanted or text
    assert dockerfile.with_images({"base": "ours"}, {}) == wanted
