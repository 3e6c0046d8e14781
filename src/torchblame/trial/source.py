"""A file of the user's, and edits to it that leave every other byte as it is."""

import ast
import functools
import io
import itertools
import tokenize
from typing import NamedTuple

from torchblame.trial.brief import Site

_Placed = ast.expr | ast.stmt | ast.keyword


class Edit(NamedTuple):
    file: str
    start: int  # in bytes
    end: int
    text: bytes


class Source:
    def __init__(self, file: str, content: bytes) -> None:
        self.file, self.content = file, content
        self._tree = ast.parse(content)
        encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0]
        self._encoding = encoding.removesuffix("-sig")
        mark = 3 if encoding != self._encoding else 0
        self._lines = content[mark:].splitlines(keepends=True)
        self._starts = list(itertools.accumulate(map(len, self._lines), initial=mark))
        self._newline = "\r\n" if b"\r\n" in content else "\n"

    def call_at(self, site: Site) -> ast.Call | None:
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == (
                site.end_line,
                site.end_column,
            ):
                return node
        return None

    def statements_around(self, line: int) -> list[ast.stmt]:
        """Outermost first."""
        statements = (node for node in ast.walk(self._tree) if isinstance(node, ast.stmt))
        return [s for s in statements if s.lineno <= line <= (s.end_lineno or s.lineno)]

    def replace(self, node: _Placed, text: str) -> Edit:
        return self._edit(self._start(node), self._end(node), text)

    def add_argument(self, call: ast.Call, text: str) -> Edit:
        """As the last. It gets a line of its own where the others have theirs."""
        arguments: list[_Placed] = [*call.args, *call.keywords]
        last, closing = max(arguments, key=self._end), self._end(call) - 1
        between = self.content[self._end(last) : closing].splitlines()
        # Only brackets, a comma and comments can come after the last argument.
        code = b"".join(line.partition(b"#")[0] for line in between)
        if b"," in code:
            indent, closing_line = self._indent(last), self._starts[(call.end_lineno or 1) - 1]
            if indent is not None and not self.content[closing_line:closing].strip():
                return self._edit(closing_line, closing_line, f"{indent}{text},{self._newline}")
            return self._edit(closing, closing, f" {text},")
        place = closing if b")" in code else self._end(last)
        return self._edit(place, place, f", {text}")

    def insert_before(self, statement: ast.stmt, text: str) -> Edit | None:
        """None if the statement doesn't begin its line."""
        indent, start = self._indent(statement), self._starts[statement.lineno - 1]
        return None if indent is None else self._edit(start, start, indent + text + self._newline)

    def add_import(self, module: str) -> list[Edit]:
        """None if the file has it."""
        body = self._tree.body
        for statement in body:
            for name in statement.names if isinstance(statement, ast.Import) else ():
                if name.name.partition(".")[0] == module and not name.asname:
                    return []
        has_docstring = ast.get_docstring(self._tree) is not None
        first = next(s for s in body[has_docstring:] if getattr(s, "module", "") != "__future__")
        line = min([first.lineno, *(d.lineno for d in getattr(first, "decorator_list", ()))])
        start = self._starts[line - 1]
        return [self._edit(start, start, f"import {module}{self._newline}")]

    def _edit(self, start: int, end: int, text: str) -> Edit:
        return Edit(self.file, start, end, text.encode(self._encoding))

    def _indent(self, node: _Placed) -> str | None:
        before = self.content[self._starts[node.lineno - 1] : self._start(node)]
        return None if before.strip() else before.decode()

    def _start(self, node: _Placed) -> int:
        return self._offset(node.lineno, node.col_offset)

    def _end(self, node: _Placed) -> int:
        return self._offset(node.end_lineno or node.lineno, node.end_col_offset or 0)

    def _offset(self, line: int, column: int) -> int:
        """`ast` counts a line's bytes in UTF-8, whatever the file is in."""
        before = self._lines[line - 1].decode(self._encoding).encode()[:column].decode()
        return self._starts[line - 1] + len(before.encode(self._encoding))


@functools.cache
def read_source(file: str) -> Source | None:
    try:
        with open(file, "rb") as opened:
            return Source(file, opened.read())
    except (OSError, SyntaxError, ValueError):
        return None
