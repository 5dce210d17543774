"""A skeleton is used only where it gives the template's own text, and the sandbox's short cuts are safe."""

from itertools import product

import jinja2
import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from support import assistant, chat, user

from mlx_dataprep.fastpath.shapes import Shaper
from mlx_dataprep.fastpath.skeletons import Skeletons
from mlx_dataprep.model.engine import TokenizerInfo
from mlx_dataprep.model.jinja import ChatEnvironment, to_json, variables

INFO = TokenizerInfo(True, None, 0, None, None, {}, [], {}, [], [], None, None, "", None)
TEXTS = ["jade", "kelp", "Amber heron.", 'a "<quoted>" ötter in a long row.', " padded\n", "<think>\ne</think> k"]
VALUES = [{"b": 1, "a": "é\n"}, {"a": {"deep": [1.0, None]}, "items": True}, {"name": "jade"}, {"name": "kelp"}]


def filled_rows(source, rows):
    """How many rows a skeleton renders. Each must get the text that Jinja gives it."""
    skeletons, template, shaper, count = Skeletons(source, {}), ChatEnvironment().from_string(source), Shaper(INFO), 0
    for messages, tools in rows:
        shape, texts, values = shaper.of(messages, tools)
        if (skeleton := skeletons.get(shape, False)) and (text := skeleton.fill(texts, values)) is not None:
            assert text == template.render(variables(messages, tools, False))
            count += 1
    return count


def filled_chats(expression):
    rows = [(chat(a, b, c)["messages"], None) for a, b in product(TEXTS, TEXTS) for c in (a, "zinc")]
    return filled_rows(f"{{% for m in messages %}}[{{{{ {expression} }}}}]{{% endfor %}}", rows) / len(rows)


def filled_calls(expression):
    rows = []
    for arguments, tool, id in product(VALUES, VALUES, ["c1", "c2"]):
        call = {"id": "c1", "type": "function", "function": {"name": 'fi"nd', "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": id, "content": "found"}
        rows.append(([user("a"), assistant("", tool_calls=[call]), result], [{"type": "function", "function": tool}]))
    source = "{% set call = messages[1].tool_calls[0] %}{% set a = call.function.arguments %}"
    return filled_rows(f"{source}{{{{ {expression} }}}}", rows) / len(rows)


@pytest.mark.parametrize(
    "expression",
    [
        "m.content | upper",
        "m.content | tojson | tojson",
        "m.content | tojson | length",
        "'hit' if '\\\\' in m.content | tojson else m.content",
        "m.content | replace('er', 'ER')",
        "m.content | truncate(20)",
        "m.content | safe + m.content",
        "m.content[1:]",
        "m.content[0] * 3",
        "m.content.split()[-1]",
        "m.content.strip('a.')",
        "m | string",
        "m.values() | join('-')",
        "'%-30s' % m.content",
        "'long' if m.content | length > 14 else m.content",
        "'same' if m.content == messages[0].content and not loop.first else m.content",
        "'same' if m == messages[0] and not loop.first else m.content",
        "'hit' if m.content == 'jade' else m.content",
        "'hit' if m.content in ['jade', 'kelp'] else m.content",
        "'hit' if m.content in 'a jade b' else m.content",
        "'hit' if m.content is lower else m.content",
        "'hit' if m.content < 'k' else m.content",
        "'hit' if m.content.startswith('ja') else m.content",
        "'hit' if 'e!' in m.content ~ '!' else m.content",
        "'hit' if '!k' in '!' ~ m.content else m.content",
        "'hit' if 'ek' in messages | map(attribute='content') | join else m.content",
        "'hit' if messages | selectattr('content', 'eq', 'jade') | list else m.content",
        "{'jade': 'hit'}.get(m.content, m.content)",
    ],
)
def test_a_trace_never_hides_what_a_template_does_with_a_text(expression):
    filled_chats(expression)


@pytest.mark.parametrize(
    "expression",
    [
        "m.content | trim",
        "m.content | tojson",
        "{'text': m.content} | tojson(indent=2, ensure_ascii=true)",
        "m.content.split('</think>')[-1].lstrip('\\n')",
    ],
)
def test_what_templates_usually_do_with_a_text_is_traced(expression):
    assert filled_chats(expression) == 1


@pytest.mark.parametrize(
    "expression",
    [
        *("a | length", "a.name", "a['name']", "a.items() | list", "a | items | list", "a | list", "a | dictsort"),
        *("'name' in a", "a == {'name': 'jade'}", "a == tools[0].function", "a in [{'name': 'jade'}]", "a.number"),
        *("[a] | map(attribute='name') | list", "[a] | selectattr('name') | list | length", "dict(a)", "a | first"),
        *("'jade' in a | tojson", "'jade' in a | string", "(a | tojson)[1:]", "a | tojson | tojson", "'%s' % a"),
        *("(a | tojson).replace('é', 'e')", "a | tojson == tools[0].function | tojson", "a | tojson(indent='-')"),
    ],
)
def test_a_trace_never_hides_what_a_template_does_with_a_value(expression):
    filled_calls(expression)


@pytest.mark.parametrize(
    "expression",
    [
        *("a | tojson", "a", "tools | string", "tools | tojson(indent=4)", "call.function | tojson(sort_keys=true)"),
        *("tools | map('tojson') | join(', ')", "a | tojson(separators=(',', ':'), ensure_ascii=true)"),
        *("[a is mapping, a is string, a is iterable, a is sequence, not a]", "call.id == messages[2].tool_call_id"),
    ],
)
def test_what_templates_usually_do_with_a_value_is_traced(expression):
    assert filled_calls(expression) == 1


TOOLS = [
    {"name": "jade", "description": "Kelp.", "parameters": {"properties": {"port": {"type": "string"}}}},
    {"name": "kelp", "description": " Padded.\n", "parameters": {"properties": {}}},
    {"name": "reed", "description": "", "parameters": {}},
    {"name": "vale"},
]
SPELL = "{{ f.name }}({{ f.parameters.properties | list if f.parameters }}) {{ f.description }}"


def filled_tools(source):
    pairs = [[{"type": "function", "function": tool} for tool in pair] for pair in product(TOOLS, TOOLS)]
    rows = [(chat(text, "b")["messages"], tools) for tools in pairs for text in ("jade", "zinc")]
    source = source.replace("EACH", "{% for t in tools %}{% set f = t.function %}").replace("SPELL", SPELL)
    return filled_rows(source.replace("END", "{% endfor %}"), rows) / len(rows)


@pytest.mark.parametrize(
    "source",
    [
        "EACH SPELL; END",
        "EACH{{ loop.index }} SPELL{{ ',' if not loop.last else '.' }}END",
        "{% macro m(f) %}{% if f.name %}{% set x = 1 %}{% endif %}SPELL{{ x }}{% endmacro %}EACH{{ m(f) }}.END",
        "{% macro all(tools, end) %}EACH\n\nSPELL{{ end }} END{% endmacro %}{{ all(tools, '!') | trim }}",
    ],
)
def test_tools_that_a_template_spells_out_are_traced(source):
    assert filled_tools(source) == 1


@pytest.mark.parametrize(
    "source",
    [
        "{% set all %}EACHSPELLEND{% endset %}{{ all | trim }}",
        "{% set all %}EACHSPELL.END{% endset %}{{ 'hit' if 'Kelp' in all else all }}",
        "{% set all %}EACHSPELL.END{% endset %}{{ all | length }}",
        "{% set ns = namespace(n='') %}EACHSPELL.{% set ns.n = f.name %}END{{ ns.n }}",
        "EACHSPELL.{% if f.name == 'jade' %}{% break %}{% endif %}END",
        "EACHSPELL.{{ loop.previtem.function.name if not loop.first }}END",
        "EACHSPELL.{{ 'hit' if f.name == messages[0].content }}END",
        "EACHSPELL.{{ tools[0].function.name }}END",
        "{% macro m() %}{{ messages[0].content if messages }}{% endmacro %}EACHSPELL.{{ m() }}END",
        "{% set q = messages[0].content %}{% macro m() %}{{ q }}{% endmacro %}EACHSPELL.{{ m() }}END",
        "{% macro m() %}{{ t is defined }}{% endmacro %}EACHSPELL.{{ m() }}END",
    ],
)
def test_a_trace_never_hides_what_a_loop_over_tools_reads(source):
    filled_tools(source)


def test_a_tool_that_is_printed_in_part_is_left_to_the_rules():
    assert filled_tools("EACH{{ f.name }} {{ f.description }}.END") == 9 / 16


@pytest.mark.parametrize(
    "expression",
    [
        *("m.role", "m.missing", "m.items", "m.pop('role')", "m.update", "m.__class__", "l.append(1)", "l.index(1)"),
        *("'{0.__class__}'.format(m)", "'{role.__class__}'.format_map(m)", "m.role.upper()", "m.role.__len__()"),
        *("ns.x", "ns.y", "ns.__class__", "ns._Namespace__attrs", "namespace(y=2).y", "m.get('role')", "m.get()"),
    ],
)
def test_the_sandbox_allows_what_jinjas_does(expression):
    def outcome(environment):
        # The second pass meets what the first has remembered.
        source = (
            f"{{% set ns = namespace(x=1, y=3) %}}{{% for _ in 'ab' %}}{{{{ ({expression}) | string | truncate(20) }}}}"
        )
        try:
            return environment.from_string(source + "{% endfor %}").render(m={"role": "a", "update": 1}, l=[1])
        except (jinja2.TemplateError, TypeError) as error:
            return repr(error)

    assert outcome(ChatEnvironment()) == outcome(ImmutableSandboxedEnvironment())


def test_remembered_json_tells_equal_values_apart():
    values = [{"a": 1}, {"a": 1.0}, {"a": True}, {"a": None}, {"a": float("nan")}]
    assert [to_json(value)[6:-1] for value in values * 2] == ["1", "1.0", "true", "null", "NaN"] * 2
