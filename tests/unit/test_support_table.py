"""The table in docs/providers.md is the one that the code reads. Run this file to rewrite it."""

import re
from pathlib import Path

from spwn_env.providers import support

PAGE = Path(__file__).parents[2] / "docs" / "providers.md"
BETWEEN_MARKS = re.compile(r"(<!-- Generated [^\n]*\n).*?(<!-- End )", re.DOTALL)


def verdict(column, key):
    return "**refused**" if key in column.refused else "ignored" if key in column.ignored else "yes"


def regenerated():
    rows = [["setting", *support.TABLE], ["---"] * (1 + len(support.TABLE))]
    for key in support.SETTINGS:
        rows.append([f"`{key}`", *(verdict(column, key) for column in support.TABLE.values())])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    text, found = BETWEEN_MARKS.subn(rf"\1\n{table}\n\2", PAGE.read_text(encoding="utf-8"))
    assert found == 1, f"{PAGE} has lost the comments around its table"
    return text


def test_the_docs_show_what_each_provider_supports():
    remedy = "Regenerate it: tests/lab/lab tool python -m tests.unit.test_support_table"
    assert PAGE.read_text(encoding="utf-8") == regenerated(), remedy


if __name__ == "__main__":
    PAGE.write_text(regenerated(), encoding="utf-8")
