"""The template, its arguments, the system prompt and the stop tokens arrive where each runtime reads them."""

import json
from pathlib import Path

import pytest
from adapters import build_adapter
from support import TEMPLATES, build_model, chat, system, user
from transformers import AutoTokenizer

from mlx_dataprep.commands.ship import ship
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.model.reference import ReferenceEngine, load_tokenizer
from mlx_dataprep.records import Example, Kind
from mlx_dataprep.shipping.chat import ChatSetup, shared_system
from mlx_dataprep.shipping.modelfile import go_template, modelfile

PLAIN = (TEMPLATES / "plain.jinja").read_text()
THINKS = PLAIN + "{% if add_generation_prompt and enable_thinking %}<think>{% endif %}{{ style }}"
AWKWARD = 'Say "hi" \\ {{ 1 }} %} 你好\n"""'


def prompt_of(tokenizer, *messages):
    return tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)


def setup_of(model, system=None):
    return ChatSetup.of(ReferenceEngine(ModelFiles("", None, model), False), system, is_chat=True)


def test_arguments_and_system_prompt_need_not_be_passed():
    model = build_model(Path("model"), THINKS, plain_tokens=["<think>", "</think>"])
    arguments = ["enable_thinking=false", 'style={"a": [1, null]}']
    assert ship(build_adapter("adapter", model, system=AWKWARD, template_arg=arguments), format="mlx").ok
    rest = "<|close|>\n<|open|>user\nHi<|close|>\n<|open|>assistant\n{'a': [1, None]}"
    for tokenizer in (
        load_tokenizer(ModelFiles("", None, Path("shipped")), False),
        AutoTokenizer.from_pretrained("shipped"),
    ):
        assert prompt_of(tokenizer, user("Hi")) == f"<|open|>system\n{AWKWARD}{rest}"
        assert prompt_of(tokenizer, system("Mine"), user("Hi")) == f"<|open|>system\nMine{rest}"
    assert "你好" not in Path("shipped/README.md").read_text() + Path("shipped/manifest.json").read_text()


def test_transformers_thinks_where_mlx_lm_did():
    model = build_model(Path("model"), THINKS, plain_tokens=["<think>", "</think>"])
    assert ship(build_adapter("adapter", model), format="hf").ok
    assert prompt_of(AutoTokenizer.from_pretrained("shipped"), user("Hi")).endswith("<think>")


def test_the_end_of_a_turn_stops_every_runtime():
    model = build_model(Path("model"), stops=())
    assert ship(build_adapter("adapter", model), format="hf").ok
    for name in ("config.json", "generation_config.json"):
        assert json.loads(Path("shipped", name).read_text())["eos_token_id"] == [4, 2]
    assert AutoTokenizer.from_pretrained("shipped").eos_token == "<|close|>"
    assert Path("shipped/chat_template.jinja").read_text() == PLAIN


@pytest.mark.parametrize(("prompts", "shared"), [("aa", "a"), ("ab", None), ("a ", None), (" a", None), ("a", None)])
def test_a_system_prompt_that_all_rows_share(prompts, shared):
    chats = ([system(text)] * (text != " ") + chat("Hi", "Yes")["messages"] for text in prompts)
    assert shared_system(Example(Kind.CHAT, {}, messages) for messages in chats) == shared


def test_the_modelfile(original):
    setup = setup_of(original, "Be brief.")
    assert modelfile("m.gguf", setup, go_template(setup, adds_start=False), 8192) == (
        r'''FROM ./m.gguf
TEMPLATE """{{- if $.System }}{{ "<|open|>system\n" }}{{ $.System }}{{ "<|close|>\n<|open|>user\n" }}
{{- else }}{{ "<|open|>system\nBe brief.<|close|>\n<|open|>user\n" }}{{ end }}
{{- range $index, $_ := .Messages }}
{{- if eq .Role "user" }}{{ .Content }}
{{- else if eq .Role "assistant" }}{{ "<|close|>\n<|open|>assistant\n" }}{{ .Content }}{{ "<|close|>\n<|open|>user\n" }}
{{- end }}
{{- end }}{{ "<|close|>\n<|open|>assistant\n" }}"""
SYSTEM """Be brief."""
PARAMETER stop "<|close|>"
PARAMETER stop "<|eos|>"
PARAMETER num_ctx 8192
'''
    )


def test_a_system_prompt_cannot_break_out_of_the_modelfile(original):
    setup = setup_of(original, AWKWARD + "\nFROM other")
    text = modelfile("m.gguf", setup, go_template(setup, adds_start=False), 512)
    assert text.count('"""') == 2 and "\nFROM" not in text and "你好" in text


LATE = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[Q]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}{{ m.content }}[A]"
    "{% else %}{{ m.content }}<|close|>{% endif %}{% endfor %}"
)


def test_a_system_prompt_that_goes_with_the_last_question(model_with):
    template = go_template(setup_of(model_with(LATE), "Be brief"), adds_start=False)
    assert (
        template.startswith('{{ "[Q]" }}\n') and '{{ $.System }}{{ ": " }}\n{{- else }}{{ "Be brief: " }}' in template
    )


def test_a_template_with_no_form_in_go_is_left_out(model_with):
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}<|close|>{% endfor %}"
    assert go_template(setup_of(model_with(numbered)), adds_start=False) is None
    assert go_template(setup_of(model_with("refuses-system")), adds_start=False)
