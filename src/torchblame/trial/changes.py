"""How a fix is written in the user's program: edits where the source holds it, else words."""

import ast
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Protocol

from torchblame.masking import mask_source
from torchblame.trial.brief import Site
from torchblame.trial.source import Edit, Source, read_source

# An expression of only these is worked out on the spot; any other name may come from a config.
_NOT_SETTINGS = {"os", "torch", "mp", "multiprocessing", "psutil", "len", "min", "max", "int"}
_LOOPS = (ast.For, ast.While)


@dataclasses.dataclass(frozen=True)
class Written:
    text: str  # for the reader; code is in backticks
    site: Site | None = None
    edits: Sequence[Edit] = ()  # none: the reader must make the change


class Change(Protocol):
    def write(self) -> Written: ...


@dataclasses.dataclass(frozen=True)
class Advice:
    text: str
    site: Site | None = None

    def write(self) -> Written:
        return Written(self.text, self.site)


@dataclasses.dataclass(frozen=True)
class Argument:
    """Gives a call an argument, or another value for it."""

    site: Site | None
    function: str  # as the reader knows it
    name: str | None  # None: it has only a position
    value: str
    position: int | None = None
    replaces: str | None = None  # a keyword that can't stand beside it
    needs_positive: str | None = None  # a keyword without which the call would refuse it

    def write(self) -> Written:
        setting = f"{self.name}={self.value}" if self.name else self.value
        text = f"Pass `{setting}` to {self.function}"
        if self.site and self.site.library:
            return Written(f"{text}, through the settings of {self.site.library}.", self.site)
        source = self.site and read_source(self.site.file)
        call = source and self.site and source.call_at(self.site)
        # A call of a factory, or of a `partial`, need not take the argument.
        if not source or not call or not self._is_direct(call):
            return Written(f"{text}.", self.site)
        keywords = {keyword.arg: keyword for keyword in call.keywords}
        given = keywords[self.name].value if self.name and self.name in keywords else None
        spread = [a for a in call.args if isinstance(a, ast.Starred)]
        if given is None and self.position is not None and not spread:
            given = next(iter(call.args[self.position :]), None)
        rival = keywords.get(self.replaces) if self.replaces else None
        for value in filter(None, (given, rival.value if rival else None)):
            if _is_setting(value):
                return Written(f"{text}, which takes it from `{_shown(value)}`.", self.site)
        if given is None and (None in keywords or spread):
            origin = keywords[None] if None in keywords else spread[0]
            return Written(f"{text}, which takes its arguments from `{_shown(origin)}`.", self.site)
        value_text = self.value
        guard = keywords.get(self.needs_positive) if self.needs_positive else None
        if guard and not isinstance(guard.value, ast.Constant):
            value_text = ast.unparse(ast.Compare(guard.value, [ast.Gt()], [ast.Constant(0)]))
        if given:
            edits = [source.replace(given, value_text)]
            if rival:
                edits.append(source.replace(rival.value, "None"))
        elif rival:
            edits = [source.replace(rival, f"{self.name}={value_text}")]
        elif self.name and (call.args or call.keywords):
            edits = [source.add_argument(call, f"{self.name}={value_text}")]
        else:
            edits = []
        return Written(f"{text}.", self.site, edits)

    def _is_direct(self, call: ast.Call) -> bool:
        called = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
        is_super = called == "__init__" and ast.unparse(call.func).startswith("super(")
        return is_super or called in (self.function, self.function.rpartition(".")[2])


@dataclasses.dataclass(frozen=True)
class BeforeLoop:
    """A statement to run once, when everything has been built."""

    stack: Sequence[Site]  # the user's frames at the first step, innermost first
    statement: str
    module: str  # which it needs

    def write(self) -> Written:
        text = f"Call `{self.statement}` once, before the training loop."
        found = [(s, source) for s in self.stack if (source := read_source(s.file))]
        # The outermost loop. Where a library has the loop, the statement that calls it.
        for site, source in reversed(found):
            if loop := _outermost_loop(source, site):
                return self._before(loop, source, site, text)
        for site, source in found[:1]:
            if statements := source.statements_around(site.line):
                return self._before(statements[-1], source, site, text)
        return Written(text)

    def _before(self, statement: ast.stmt, source: Source, site: Site, text: str) -> Written:
        edit = source.insert_before(statement, self.statement)
        edits = [*source.add_import(self.module), edit] if edit else []
        return Written(text, site._replace(line=statement.lineno), edits)


@dataclasses.dataclass(frozen=True)
class CompileModel:
    site: Site | None  # where the model is called
    torchs_own: bool = False  # such as a `Sequential`, for which `.compile()` does nothing

    def write(self) -> Written:
        source = self.site and not self.site.library and read_source(self.site.file)
        if source and self.site and (call := source.call_at(self.site)):
            loop = _outermost_loop(source, self.site)
            if loop and isinstance(call.func, ast.Name) and call.func.id not in _assigned(loop):
                statement = self._statement(call.func.id)
                edit = source.insert_before(loop, statement)
                edits = (
                    [*(source.add_import("torch") if self.torchs_own else ()), edit] if edit else []
                )
                site = self.site._replace(line=loop.lineno)
                return Written(f"Add `{statement}` before the loop.", site, edits)
        return Written(
            f"For this model, add `{self._statement('model')}` before the loop.", self.site
        )

    def _statement(self, name: str) -> str:
        if self.torchs_own:
            return f"{name}.forward = torch.compile({name}.forward)"
        return f"{name}.compile()"


def _outermost_loop(source: Source, site: Site) -> ast.stmt | None:
    """Within the function that `site` is in."""
    inward = source.statements_around(site.line)
    in_function = itertools.takewhile(lambda s: not isinstance(s, ast.FunctionDef), inward[::-1])
    loops = [statement for statement in in_function if isinstance(statement, _LOOPS)]
    return loops[-1] if loops else None


def _assigned(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def _is_setting(value: ast.expr) -> bool:
    return any(
        (isinstance(node, ast.Name) and node.id not in _NOT_SETTINGS)
        or (isinstance(node, ast.Attribute) and node.attr in ("environ", "getenv"))
        for node in ast.walk(value)
    )


def _shown(node: ast.AST) -> str:
    return mask_source(ast.unparse(node))
