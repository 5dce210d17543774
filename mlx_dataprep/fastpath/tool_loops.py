"""Traces templates that spell out each tool field by field.

No trace can follow that, since tools differ in their fields. But the body of such a loop reads nothing of the row
except its tool. So the trace leaves a placeholder there, and the body is rendered apart, once for each distinct tool.
"""

import copy
import marshal
from collections import Counter
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

import jinja2
from jinja2 import meta, nodes

from mlx_dataprep.fastpath.placeholders import Conditions, Printed, Untraceable, has_placeholder
from mlx_dataprep.fastpath.shapes import sample_tool
from mlx_dataprep.fastpath.tracer import Opaque, Tracer, filtered
from mlx_dataprep.model.jinja import ChatEnvironment
from mlx_dataprep.rules.template import prints_tool

_LOOP_FIELDS = {"first", "last", "index", "index0", "length", "revindex", "revindex0"}
_HOLE = Ellipsis  # stands for the tool in a body's variables; no JSON holds it
_MOST_REMEMBERED, _LONGEST_REMEMBERED = 4096, 2**13


class ToolTracer(Tracer):
    """A `Tracer` that steps over each loop body whose variables hold one tool and nothing else of the row."""

    def __init__(self, source: str, context: dict[str, Any]) -> None:
        self._bodies: list[nodes.Template] = []
        self._spellers: dict[tuple[int, str], _Speller] = {}
        self._tool_count = 0
        self._plain = ChatEnvironment()
        self._compiled = cache(lambda body: self._plain.from_string(self._bodies[body], context))
        super().__init__(source, context)

    def trace(self, variables: dict[str, Any], conditions: Conditions, printed: dict[int, Printed]) -> str:
        self._tool_count = len(variables["tools"] or ())  # the tools are a row's first values
        return super().trace(variables, conditions, printed)

    def prepared(self, tree: nodes.Template) -> nodes.Template:
        """Give each loop that qualifies a second body, which prints a placeholder."""
        plain = self._plain
        macros, looked_up = _closed_macros(tree, plain)
        every_macro = {macro.name for macro in tree.find_all(nodes.Macro)}
        found = []
        for loop in tree.find_all(nodes.For):
            names = meta.find_undeclared_variables(_template_of(loop.body, plain))
            variables = _variables(loop, names - every_macro)
            # The body's variables become global, where a macro could mistake one for a name that it looks up.
            is_closed = not names & every_macro or (names & every_macro <= macros.keys() and not names & looked_up)
            if variables and is_closed and not (loop.find(nodes.Break) or loop.find(nodes.Continue)):
                found.append((loop, variables, nodes.Const(len(self._bodies))))
                called = macros.values() if names & every_macro else ()
                self._bodies.append(_template_of([*called, *loop.body], plain))
        tree = super().prepared(tree)
        for loop, variables, number in found:
            spelled = nodes.Output([filtered(variables, "_spelled", number)], lineno=loop.lineno)
            loop.body = [nodes.If(filtered(variables, "_holds_one_tool"), [spelled], [], loop.body, lineno=loop.lineno)]
        self.filters |= {"_holds_one_tool": self._holds_one_tool, "_spelled": self._spelled}
        return tree

    def _holds_one_tool(self, variables: dict[str, Any]) -> bool:
        tools: set[int] = set()
        try:
            _with_holes(variables, tools)
        except Untraceable:
            return False
        return len(tools) == 1 and min(tools) < self._tool_count

    def _spelled(self, variables: dict[str, Any], body: int) -> str:
        tools: set[int] = set()
        variables = _with_holes(variables, tools)
        if (key := (body, repr(variables))) not in self._spellers:
            self._spellers[key] = _Speller(self._compiled(body), variables)
        speller = self._spellers[key]
        return speller.before + self.placeholder_for(Printed(True, tools.pop(), None, speller=speller)) + speller.after


class _Speller:
    """Renders a loop's body for any tool.

    A placeholder stands for a text with no whitespace at either end. So the trace holds the whitespace around a
    sample tool's text, and fits only the tools that get the same.
    """

    def __init__(self, body: jinja2.Template, variables: dict[str, Any]) -> None:
        self._template, self._variables = body, variables
        sample = self._template.render(_filled(variables, sample_tool("")))
        self.before, _, self.after = sample.partition(sample.strip())
        self._remembered = lru_cache(_MOST_REMEMBERED)(lambda packed: self._text(marshal.loads(packed)))

    def __call__(self, tool: dict[str, Any]) -> str:
        """The tool's text. It is empty if the template refuses the tool, or may leave a part of it out."""
        packed = marshal.dumps(tool, 2)
        return self._remembered(packed) if len(packed) <= _LONGEST_REMEMBERED else self._text(tool)

    def _text(self, tool: dict[str, Any]) -> str:
        try:
            whole = self._template.render(_filled(self._variables, tool))
        except Exception:  # the ordinary renderer reports the template's own errors
            return ""
        text = whole.strip()
        return text if whole == self.before + text + self.after and prints_tool(tool, text) else ""


def _variables(loop: nodes.For, names: set[str]) -> nodes.Dict | None:
    """An expression for the variables that a loop's body reads. None if it uses `loop` for more than its position."""
    values: dict[str, nodes.Expr] = {name: nodes.Name(name, "load") for name in sorted(names)}
    if "loop" in names:
        fields = [node.attr for node in loop.find_all(nodes.Getattr) if node.node == values["loop"]]
        uses = sum(node.name == "loop" for node in loop.find_all(nodes.Name))
        if len(fields) < uses or not _LOOP_FIELDS.issuperset(fields):
            return None
        values["loop"] = _dictionary({field: nodes.Getattr(values["loop"], field, "load") for field in fields})
    return _dictionary(values)


def _dictionary(values: dict[str, nodes.Expr]) -> nodes.Dict:
    return nodes.Dict([nodes.Pair(nodes.Const(name), value) for name, value in values.items()])


def _template_of(statements: Iterable[nodes.Node], environment: jinja2.Environment) -> nodes.Template:
    """A copy of the statements, since compiling and tracing change a tree."""
    listed = list(statements)
    shared = {id(node.environment): environment for node in listed}
    template = nodes.Template(copy.deepcopy(listed, shared), lineno=1)
    template.set_environment(environment)
    return template


def _closed_macros(tree: nodes.Template, plain: ChatEnvironment) -> tuple[dict[str, nodes.Macro], set[str]]:
    """The macros that read nothing of the row but their arguments, and the names that they look up outside.

    Such a name is a constant of the context, or undefined. A macro's own name must mean nothing else anywhere.
    """
    bound = Counter(_bound_names(tree))
    macros = {node.name: node for node in tree.body if isinstance(node, nodes.Macro) and bound[node.name] == 1}
    others = [node for node in tree.body if not any(node is macro for macro in macros.values())]
    outside = nodes.Template(others)
    varying = {"messages", "tools", "add_generation_prompt", *_bound_names(outside)}
    reads = {name: meta.find_undeclared_variables(_template_of([macro], plain)) for name, macro in macros.items()}
    while opened := next((name for name in macros if reads[name] & varying), None):
        del macros[opened]
        varying.add(opened)
    return macros, {read for name in macros for read in reads[name]} - macros.keys()


def _bound_names(tree: nodes.Template) -> list[str]:
    """The name of each variable that is set, of each parameter and of each macro."""
    variables = [node.name for node in tree.find_all(nodes.Name) if node.ctx != "load"]
    return variables + [macro.name for macro in tree.find_all(nodes.Macro)]


def _with_holes(variable: Any, found: set[int]) -> Any:
    """A copy with a hole for each of the row's values, whose numbers go into `found`. The rest must be constant."""
    if isinstance(variable, Opaque):
        found.add(variable.number)
        return _HOLE
    if type(variable) is dict:
        return {key: _with_holes(item, found) for key, item in variable.items()}
    if type(variable) is list:
        return [_with_holes(item, found) for item in variable]
    if has_placeholder(variable) or not isinstance(variable, str | int | float | jinja2.Undefined | None):
        raise Untraceable
    return variable


def _filled(variable: Any, tool: dict[str, Any]) -> Any:
    if type(variable) is dict:
        return {key: _filled(item, tool) for key, item in variable.items()}
    if type(variable) is list:
        return [_filled(item, tool) for item in variable]
    return tool if variable is _HOLE else variable
