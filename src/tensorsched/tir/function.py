"""Functions, and modules of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensorsched.error import TVMError
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.dtype import HANDLE
from tensorsched.tir.expr import Var, convert
from tensorsched.tir.stmt import Stmt, as_stmt


def _highlighted(script: str) -> str:
    """Only notebooks ask for this, and IPython depends on Pygments."""
    from pygments import formatters, highlight, lexers  # type: ignore[import-untyped]

    # The colours are for a light page, whatever the notebook's own is.
    style = formatters.HtmlFormatter(noclasses=True, prestyles="color: black")
    return highlight(script, lexers.PythonLexer(), style)


class Attributes(dict[str, Any]):
    """A dictionary whose entries are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class PrimFunc:
    """A function. A Buffer among `params` becomes a handle with an entry in `buffer_map`."""

    __slots__ = ("attrs", "body", "buffer_map", "params", "ret_type")

    def __init__(
        self,
        params: Sequence[Any],
        body: Any,
        ret_type: Any = None,
        buffer_map: Mapping[Var, Buffer] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        self.buffer_map = dict(buffer_map or {})
        self.params: list[Var] = []
        for parameter in params:
            variable = Var(parameter.name, HANDLE) if isinstance(parameter, Buffer) else convert(parameter)
            if not isinstance(variable, Var):
                raise TVMError(f"A parameter must be a Var or a Buffer, not `{parameter}`.")
            if isinstance(parameter, Buffer):
                self.buffer_map[variable] = parameter
            self.params.append(variable)
        self.body: Stmt = as_stmt(body)
        self.ret_type = ret_type
        self.attrs = Attributes(attrs or {})

    def with_body(self, new_body: Stmt) -> PrimFunc:
        return PrimFunc(self.params, new_body, self.ret_type, self.buffer_map, self.attrs)

    def with_attr(self, key: str | Mapping[str, Any], value: Any = None) -> PrimFunc:
        added = {key: value} if isinstance(key, str) else key
        return PrimFunc(self.params, self.body, self.ret_type, self.buffer_map, {**self.attrs, **added})

    def same_as(self, other: Any) -> bool:
        return self is other

    def script(self, name: str | None = None, **_style: Any) -> str:
        from tensorsched.tir.printer import format_func

        return format_func(self, name or self.attrs.get("global_symbol", "main"))

    def show(self, **_style: Any) -> None:
        print(self.script())

    def __repr__(self) -> str:
        return self.script()

    def _repr_html_(self) -> str:
        return _highlighted(self.script())


class IRModule:
    """Functions by name."""

    def __init__(self, functions: Mapping[str, PrimFunc] | None = None) -> None:
        self.functions = dict(functions or {})

    @classmethod
    def from_expr(cls, func: PrimFunc) -> IRModule:
        return cls({"main": func})

    def __getitem__(self, name: str) -> PrimFunc:
        if name not in self.functions:
            raise TVMError(f"The module has no function {name!r}; it has {list(self.functions)}.")
        return self.functions[name]

    def __setitem__(self, name: str, func: PrimFunc) -> None:
        self.functions[name] = func

    def __iter__(self) -> Iterator[str]:
        return iter(self.functions)

    def update(self, other: IRModule) -> None:
        self.functions.update(other.functions)

    def script(self, **_style: Any) -> str:
        """The module as text. TVM's options for its style are ignored."""
        return "\n\n".join(func.script(name) for name, func in self.functions.items())

    astext = script

    def show(self, **_style: Any) -> None:
        print(self.script())

    def __repr__(self) -> str:
        return self.script()

    def _repr_html_(self) -> str:
        return _highlighted(self.script())
