"""Runs a template on placeholders, and learns for which real rows the result holds.

Every operation on a string that contains a placeholder is watched. One whose outcome cannot depend on the text is
allowed. A search is allowed, and adds the condition that the text does not match. Printing as JSON gives a new
placeholder. Any other operation ends the trace.
"""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from mlx_dataprep.fastpath.placeholders import (
    FIRST_PRINTED,
    MOST_NUMBERS,
    PLACEHOLDER,
    Conditions,
    Printed,
    Untraceable,
    has_placeholder,
    literals,
    number_of,
    placeholder,
)
from mlx_dataprep.model.jinja import ChatEnvironment, to_json

# Stands for a placeholder within JSON, where nothing in it is escaped.
_TOKEN = "f3b1c0de-placeholder"
_IN_JSON = re.compile(rf'"{_TOKEN}-value-(\d+)"|{_TOKEN}-text-(\d+);')

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "in": lambda item, whole: item in whole,
    "notin": lambda item, whole: item not in whole,
}
_TYPE_TESTS = {"defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "number", "boolean"}
_TYPE_TESTS |= {"true", "false", "integer", "float", "callable"}
_STRUCTURE_FILTERS = {"length", "count", "list", "first", "last", "reverse", "items", "map", "join"}
_STRUCTURE_FILTERS |= {"select", "reject", "selectattr", "rejectattr"}
_TRIMS = {"trim", "strip", "lstrip", "rstrip"}
_SEARCHES = {"split", "rsplit", "replace", "startswith", "endswith", "partition", "rpartition"}


class Opaque:
    """Stands for a value: an object that is not empty. A template may test its type or print it, and nothing else."""

    def __init__(self, number: int, as_text: Callable[[Printed], str]) -> None:
        self.number, self._as_text = number, as_text

    def __repr__(self) -> str:
        return self._as_text(Printed(True, self.number, None))

    def __bool__(self) -> bool:
        return True

    def _refuse(self, *_: object) -> NoReturn:
        raise Untraceable

    __eq__ = __hash__ = __iter__ = __len__ = __contains__ = __getitem__ = _refuse


def _for_json(value: Any) -> Any:
    """A copy in which tokens stand for the placeholders and values."""
    if isinstance(value, Opaque):
        return f"{_TOKEN}-value-{value.number}"
    if isinstance(value, str):
        literals(value)
        return PLACEHOLDER.sub(lambda match: f"{_TOKEN}-text-{number_of(match)};", value)
    if isinstance(value, dict):
        return {_refuse(_holds_text, key): _for_json(item) for key, item in value.items()}
    return list(map(_for_json, value)) if isinstance(value, list | tuple) else value


def _holds_text(value: object) -> bool:
    """Whether a placeholder or a value may be anywhere in this object."""
    if isinstance(value, dict):
        return any(map(_holds_text, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return any(map(_holds_text, value))
    return has_placeholder(value) or not (value is None or isinstance(value, str | int | float | jinja2.Undefined))


class _Watch(NodeTransformer):
    """Rewrites what Jinja would compile to bare Python, such as comparisons, as filters that the tracer watches."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.Compare):
            return self._comparison(node)
        if isinstance(node, nodes.For):
            node.iter = filtered(node.iter, "_no_text")
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            node.node = filtered(node.node, "_no_text")
        elif isinstance(node, nodes.Pair):
            node.key = filtered(node.key, "_no_text")
        return node

    def _comparison(self, node: nodes.Compare) -> nodes.Expr:
        left, (first, *more) = node.expr, node.ops
        is_length = isinstance(left, nodes.Filter) and left.name == "length"
        if is_length and not more and isinstance(first.expr, nodes.Const) and first.expr.value == 0:
            left.name = "_length"  # type: ignore[attr-defined]
            return node
        if not more and first.op in _COMPARISONS:
            return filtered(left, "_compare", nodes.Const(first.op), first.expr)
        node.expr = filtered(left, "_free_of_text")
        for operand in node.ops:
            operand.expr = filtered(operand.expr, "_free_of_text")
        return node


def filtered(node: nodes.Node, name: str, *arguments: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno)


def _refuse(test: Callable[[Any], object], value: Any) -> Any:
    if test(value):
        raise Untraceable
    return value


def _type_test(test: Any) -> Any:
    """The test, taking a value's placeholder for an object."""
    return lambda value: test({"key": "value"} if isinstance(value, Opaque) else value)


class Tracer(ChatEnvironment):
    """A template, compiled so that whatever it does with a placeholder is seen."""

    intercepted_binops = frozenset("%")

    def __init__(self, source: str, context: dict[str, Any]) -> None:
        super().__init__()
        self._conditions = Conditions()
        self._printed: dict[int, Printed] = {}
        self._numbers: dict[Printed, int] = {}  # the same in every trace, so that two skeletons can be compared
        self.filters = {name: self._watched(name, function, self._filter) for name, function in self.filters.items()}
        self.tests = {name: self._watched(name, function, self._test) for name, function in self.tests.items()}
        self.tests |= {name: _type_test(self.tests[name]) for name in _TYPE_TESTS}
        self.filters |= {
            "tojson": self._to_json,
            "_length": len,
            "_compare": self._compare,
            "_no_text": functools.partial(_refuse, has_placeholder),
            "_free_of_text": functools.partial(_refuse, _holds_text),
        }
        tree = self.prepared(self.parse(source))
        tree.set_environment(self)
        self._template = self.from_string(tree, context)

    def prepared(self, tree: nodes.Template) -> nodes.Template:
        """The template's tree as it is compiled."""
        return _Watch().visit(tree)

    def opaque(self, number: int) -> object:
        """The placeholder for a row's value."""
        return Opaque(number, self.placeholder_for)

    def trace(self, variables: dict[str, Any], conditions: Conditions, printed: dict[int, Printed]) -> str:
        """Render with placeholders. Adds what that relies on to `conditions`, and new placeholders to `printed`."""
        self._conditions, self._printed = conditions, printed
        try:
            text = self._template.render(variables)
        except Exception:  # the ordinary renderer reports the template's own errors
            raise Untraceable from None
        literals(text)
        return text

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        given = [*args, *(value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars"))]
        if has_placeholder(owner):
            self._text_method(name, str(owner), given)
        elif isinstance(owner, dict) and name in ("get", "items", "keys", "values"):
            _refuse(_holds_text, given[:1])
        elif not (isinstance(function, Macro | LoopContext) or function is Namespace):
            _refuse(_holds_text, [owner, *given])
        return super().call(context, function, *args, **kwargs)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if isinstance(obj, Opaque):
            raise Untraceable
        return super().getattr(obj, attribute)

    def getitem(self, whole: Any, key: Any) -> Any:
        if has_placeholder(key) or (has_placeholder(whole) and not isinstance(key, str)):
            raise Untraceable
        return super().getitem(whole, key)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return super().call_binop(context, operator, *_refuse(_holds_text, (left, right)))

    def _watched(self, name: str, function: Any, watch: Callable[[str, Any, list[Any]], None]) -> Any:
        skipped = int(hasattr(function, "jinja_pass_arg"))

        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            watch(name, args[skipped], [*args[skipped + 1 :], *kwargs.values()])
            return function(*args, **kwargs)

        return watched

    def placeholder_for(self, printed: Printed) -> str:
        """The placeholder for a string that the template makes of a text or a value."""
        number = self._numbers.setdefault(printed, FIRST_PRINTED + len(self._numbers))
        if printed.source >= FIRST_PRINTED or number >= MOST_NUMBERS:
            raise Untraceable
        self._printed[number] = printed
        return placeholder(number)

    def _to_json(
        self,
        value: Any,
        ensure_ascii: bool = False,
        indent: Any = None,
        separators: Any = None,
        sort_keys: bool = False,
    ) -> str:
        options = _refuse(_holds_text, (ensure_ascii, indent, separators and tuple(separators), sort_keys))
        if not isinstance(indent, int | None) or "\n" in "".join(separators or ()):
            raise Untraceable
        text = to_json(_for_json(value), *options)

        def restore(match: re.Match[str]) -> str:
            if match[2]:
                return self.placeholder_for(Printed(False, int(match[2]), options))
            line = text[text.rfind("\n", 0, match.start()) + 1 : match.start()]
            return self.placeholder_for(Printed(True, int(match[1]), options, " " * (len(line) - len(line.lstrip()))))

        return _IN_JSON.sub(restore, text)

    def _test(self, name: str, value: Any, given: list[Any]) -> None:
        if name not in _TYPE_TESTS:
            _refuse(_holds_text, [value, *given])

    def _filter(self, name: str, value: Any, given: list[Any]) -> None:
        if name in ("default", "d", "string"):
            return
        if has_placeholder(value):
            self._text_method(name, value, given)
        else:
            _refuse(_holds_text, given if name in _STRUCTURE_FILTERS else [value, *given])

    def _text_method(self, name: str, text: str, given: list[Any]) -> None:
        if name in _SEARCHES and given and given[0] and not _holds_text(given):
            if name in ("startswith", "endswith") and len(given) > 1:
                raise Untraceable
            self._conditions.exclude(given[0], text)
        elif name not in _TRIMS or any(str(characters).strip() for characters in given):
            raise Untraceable

    def _compare(self, left: Any, relation: str, right: Any) -> Any:
        if relation in ("eq", "ne"):
            self._equality(left, right)
        elif has_placeholder(right):
            self._conditions.exclude(left, right)
        elif isinstance(right, dict | list | tuple):
            for item in right:
                self._equality(left, item)
        else:
            _refuse(_holds_text, (left, right))
        return _COMPARISONS[relation](left, right)

    def _equality(self, left: Any, right: Any) -> None:
        if isinstance(left, str) and isinstance(right, str):
            if left == right:
                return
            if has_placeholder(left) and has_placeholder(right):
                self._conditions.distinct = True
                _refuse(lambda parts: len(parts) != 4 or "".join(parts).strip(), literals(left) + literals(right))
            elif has_placeholder(left) or has_placeholder(right):
                self._conditions.exclude(*((right, left) if has_placeholder(left) else (left, right)))
        elif isinstance(left, dict) and isinstance(right, dict):
            for key in left.keys() & right.keys():
                self._equality(left[key], right[key])
        elif isinstance(left, list | tuple) and isinstance(right, list | tuple):
            for pair in zip(left, right, strict=False):
                self._equality(*pair)
