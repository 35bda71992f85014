"""Reading a GraphQL request far enough to say which fields it asks for, with which arguments."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple

_TOKEN = re.compile(
    r'''[ \t\r\n,]+|\#[^\r\n]*|(?P<token>"""(?:(?!""")[^\\])*"""|"(?!"")(?:[^"\\\r\n]|\\.)*"'''
    r"|\.\.\.|[A-Za-z_]\w*|-?\d[\w.+-]*|[!$():=@\[\]{}])|(?P<other>.)",
    re.ASCII | re.DOTALL,
)
_LONGEST, _MOST_FIELDS = 1 << 18, 20_000


class Field(NamedTuple):
    name: str  # a fragment's starts with ...
    arguments: dict[str, Any]
    fields: list["Field"]


class _Variable(NamedTuple):
    name: str


def parse(query: str, values: Mapping[str, Any]) -> tuple[str, list[Field]]:
    """The kind of its one operation, and its fields, with fragments and variables filled in.

    Raises ValueError or LookupError.
    """
    reader, operations, fragments = _Reader(query), [], {}
    while reader.tokens:
        kind = "query" if reader.tokens[0] == "{" else reader.tokens.popleft()
        name = "" if reader.tokens[0] in "({@" else reader.tokens.popleft()
        if kind == "fragment" and f"...{name}" not in fragments and reader.take("on"):
            reader.tokens.popleft()
            fragments[f"...{name}"] = reader.selection()
        elif kind in ("query", "mutation"):
            operations.append((kind, reader.defaults(), reader.selection()))
        else:
            raise ValueError(kind)
    ((kind, defaults, fields),) = operations
    known, counter = defaults | dict(values), count()

    def value(given: Any) -> Any:
        if isinstance(given, dict):
            return {key: value(each) for key, each in given.items()}
        return known.get(given.name) if isinstance(given, _Variable) else given

    def filled(selection: list[Field]) -> Iterator[Field]:
        for name, arguments, inner in selection:
            if next(counter) > _MOST_FIELDS:
                raise ValueError(name)
            if name.startswith("..."):
                yield from filled(fragments[name])
            else:
                yield Field(name, value(arguments), list(filled(inner)))

    return kind, list(filled(fields))


class _Reader:
    def __init__(self, text: str) -> None:
        self.tokens: deque[str] = deque()
        for found in _TOKEN.finditer(text[:_LONGEST]):
            if found["other"] or len(text) > _LONGEST:
                raise ValueError(found["other"])
            self.tokens += filter(None, [found["token"]])

    def take(self, token: str) -> bool:
        return bool(self.tokens) and self.tokens[0] == token and bool(self.tokens.popleft())

    def defaults(self) -> dict[str, Any]:
        found, name = {}, ""
        if self.take("("):
            while (token := self.tokens.popleft()) != ")":
                if token == "$":
                    name = self.tokens.popleft()
                elif token == "=":
                    found[name] = self._value()
                elif token in "({@":
                    raise ValueError(token)
        return found

    def selection(self) -> list[Field]:
        self._skip_directives()
        if not self.take("{"):
            raise ValueError("no selection")
        fields = []
        while not self.take("}"):
            if not self.take("..."):
                fields.append(self._field())
            elif self.tokens[0] in ("on", "{", "@"):
                if self.take("on"):
                    self.tokens.popleft()
                fields += self.selection()
            else:
                fields.append(Field(f"...{self._name()}", {}, []))
                self._skip_directives()
        return fields

    def _field(self) -> Field:
        name = self._name()
        name = self._name() if self.take(":") else name
        arguments = self._pairs(")") if self.take("(") else {}
        self._skip_directives()
        return Field(name, arguments, self.selection() if self.tokens[0] == "{" else [])

    def _skip_directives(self) -> None:
        while self.take("@") and self._name():
            if self.take("("):
                self._pairs(")")

    def _name(self) -> str:
        if not (name := self.tokens.popleft()).isidentifier():
            raise ValueError(name)
        return name

    def _pairs(self, end: str) -> dict[str, Any]:
        pairs = {}
        while not self.take(end):
            if (name := self._name()) in pairs or not self.take(":"):
                raise ValueError(name)
            pairs[name] = self._value()
        return pairs

    def _value(self) -> Any:
        if self.take("$"):
            return _Variable(self._name())
        if self.take("{"):
            return self._pairs("}")
        if self.take("["):
            items = []
            while not self.take("]"):
                items.append(self._value())
            return items
        token = self.tokens.popleft()
        if token.startswith('"""'):
            return token[3:-3]
        return json.loads(token) if token.startswith('"') else token
