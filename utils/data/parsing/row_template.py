"""--prompt_template and --response_template: Jinja over a row's fields, in the sandbox.

Only the flag's text is compiled. A row's text is a value, and is never evaluated.
"""

import json
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, UndefinedError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from utils.data.parsing.options import lettered
from utils.data.reading.records import Row, Unusable, column_name, find_column, optional_text
from utils.errors import UserError


class _Missing(StrictUndefined):
    """May be tested for with `if`, but not written."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """A field called `items` or `values` comes before the method of that name."""
        return (
            obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)
        )


class _AnySpelling(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        return self.get(column_name(name), "")


def _as_json(value: Any, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str, **options)


def _written(value: Any) -> Any:
    if isinstance(value, Undefined):
        return value
    return _as_json(value) if isinstance(value, dict | list) else optional_text(value, "a field")


def _is_row(node: nodes.Expr) -> bool:
    return isinstance(node, nodes.Name) and node.name == "row"


class RowTemplate:
    def __init__(self, source: str, flag: str) -> None:
        self.source, self._flag = source, flag
        sandbox = _Sandbox(undefined=_Missing, finalize=_written, keep_trailing_newline=True)
        sandbox.filters |= {"lettered": lettered, "tojson": _as_json}
        sandbox.globals = {"range": sandbox.globals["range"]}  # the others are likely names of columns
        try:
            tree = sandbox.parse(source)
            for text in tree.find_all(nodes.TemplateData):  # a shell makes a real line break hard to type
                text.data = re.sub(r"\\(\\?)n", lambda found: "\\n" if found[1] else "\n", text.data)
            self._variables = sorted(meta.find_undeclared_variables(tree) - {"row"})
            self._template = sandbox.from_string(tree)
        except TemplateSyntaxError as error:
            raise UserError(f"{flag} is not valid Jinja: {error}", "Write a field as {{ name }}.") from error
        keys = [node.attr for node in tree.find_all(nodes.Getattr) if _is_row(node.node)]
        keys += [
            getattr(node.arg, "value", "") for node in tree.find_all(nodes.Getitem) if _is_row(node.node)
        ]
        self.names = (*self._variables, *(key for key in keys if key and isinstance(key, str)))
        if not self.names:
            raise UserError(f"{flag} {source!r} uses no field of the row.", "Write a field as {{ name }}.")

    def columns_in(self, columns: Collection[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (find_column(name, columns) for name in self.names))))

    def render(self, row: Row) -> str:
        fields = _AnySpelling({name: "" if value is None else value for name, value in row.items()})
        if all(isinstance(value := fields[name], str) and not value.strip() for name in self.names):
            raise Unusable(f"the fields of {self._flag} are missing or empty")
        try:
            return self._template.render({name: fields[name] for name in self._variables}, row=fields)
        except UndefinedError as error:
            raise Unusable(f"{self._flag} finds nothing: {error}") from error
        except Exception as error:  # A template is a program, and can raise anything.
            raise UserError(
                f"{self._flag} fails with {type(error).__name__}: {error}", "Correct it."
            ) from error


row_template = lru_cache(maxsize=8)(RowTemplate)
