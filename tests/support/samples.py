"""Seeded text that breaks careless quoting."""

import random

PIECES = [
    *" \t\n\r'\"\\$`!*?[]{}()<>|&;#~%=,:-",
    *("$HOME", "$(echo run)", "`echo run`", "${x:-y}", "--help", "-n", "'\\''", "\\n", "%s"),
    *("a", "Z9", "é", "日本", "🙂", "\x01", "\x1b[0m", "\x7f"),
]


def awkward(seed, count):
    chance = random.Random(seed)
    return ["".join(chance.choices(PIECES, k=chance.randint(0, 8))) for _ in range(count)]
