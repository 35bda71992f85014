"""How a module declares its commands and their arguments."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Argument = Callable[[Any], object]  # adds itself to a parser, or to a group of one
Run = Callable[[Namespace], int | None]  # returns the exit code; None is 0


class Command(NamedTuple):
    run: Run  # its docstring is the description in --help
    arguments: Sequence[Argument]


class Group(dict[str, Command]):
    """The commands of one module, by name."""

    def add(self, name: str, *arguments: Argument) -> Callable[[Run], Command]:
        return lambda run: self.setdefault(name, Command(run, arguments))


def argument(*names: str, **options: Any) -> Argument:
    return lambda parser: parser.add_argument(*names, **options)


def flag(*names: str, help: str) -> Argument:
    return argument(*names, action="store_true", help=help)


def one_of(*arguments: Argument) -> Argument:
    def add(parser: ArgumentParser) -> None:
        group = parser.add_mutually_exclusive_group()
        for add_to in arguments:
            add_to(group)

    return add
