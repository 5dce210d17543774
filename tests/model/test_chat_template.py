"""--chat-template, and the warnings about a template's control tokens."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
from support import TEMPLATES, assistant, build_model, calling, chat, chats, system, with_model, write_jsonl

from mlx_dataprep import check, freeze
from mlx_dataprep.errors import ModelError, UsageError
from mlx_dataprep.frozen.sequences import Sequences
from mlx_dataprep.model.chat_template import stop_tokens, stored_template, turn_ends
from mlx_dataprep.model.files import resolve_model
from mlx_dataprep.model.reference import ReferenceEngine, load_tokenizer
from mlx_dataprep.model.templates import TEMPLATE_NAMES, find_template, recipe_template
from mlx_dataprep.storage.hashing import json_sha256

OWN = TEMPLATES / "plain.jinja"
RULES = {"turn-end-printed", "control-token-missing", "control-token-untrained"}
NAMED_TOKENS = ("<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A model with every template's control tokens, but no template, and none of them as a stop token."""
    return build_model(tmp_path_factory.mktemp("base"), None, stops=(), plain_tokens=NAMED_TOKENS)


def warnings(model, rows=None, **settings):
    report = check(write_jsonl(Path("t.jsonl"), rows or chats(2)), **with_model(model, **settings))
    return RULES.intersection(report.counts)


def engine(model, name):
    return ReferenceEngine(resolve_model(str(model)).with_template(find_template(str(name))), False)


@pytest.mark.parametrize(
    ("name", "text", "stop"),
    [
        ("ChatML", "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n", "<|im_end|>"),
        (
            "llama-3",
            "<|bos|><|start_header_id|>user<|end_header_id|>\n\na<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\nb<|eot_id|>",
            "<|eot_id|>",
        ),
        ("plain", "<|bos|>### User:\na\n\n### Assistant:\nb<|eos|>\n\n", "<|eos|>"),
    ],
)
def test_a_built_in_template_and_its_stop_token(base, name, text, stop):
    built = engine(base, name)
    assert built.render(chat("a", "b")["messages"], None) == text
    assert list(stop_tokens(built.tokenizer)) == list(dict.fromkeys([stop, "<|eos|>"]))


def test_the_built_in_templates_keep_their_text_and_so_the_ids_of_copies():
    assert json_sha256([find_template(name).source for name in ("chatml", "llama3", "plain")])[:12] == "f6285f5eafd8"


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_a_built_in_template_loses_nothing(base, name):
    called = calling()
    reasoned = {"messages": [system("Be."), *chat("a")["messages"], assistant("b", reasoning_content="Since.")]}
    rows = [called, calling('{"port": "Oban"}'), called | {"messages": [system("Be."), *called["messages"]]}, reasoned]
    report = check(write_jsonl(Path("t.jsonl"), rows), **with_model(base, chat_template=name))
    assert report.ok and report.mask == "assistant"
    assert not {"content-dropped", "no-stop-token", *RULES}.intersection(report.counts)


def test_the_copy_holds_the_template_and_its_id_follows_the_text_alone(base, model):
    data = write_jsonl(Path("t.jsonl"), [chat("a", "b")])
    Path("other.jinja").write_text(OWN.read_text().replace("tools\\n", "kit\\n"))
    shutil.copy(OWN, "mine.jinja")
    names = ["mine.jinja", str(model), str(model / "tokenizer_config.json"), "other.jinja"]
    copies = [freeze(data, f"out{n}", **with_model(base, chat_template=name)).copy for n, name in enumerate(names)]
    assert copies[0].id == copies[1].id == copies[2].id != copies[3].id
    Path("mine.jinja").unlink()
    assert freeze("out0", num_layers=2, batch_size=1).copy.id == copies[0].id
    tokenizer = load_tokenizer(resolve_model(str(base)).with_template(stored_template(Path("out0"))), False)
    (row,) = Sequences.open(Path("out0"), "train")[0]
    assert tokenizer.decode(row.ids[row.trained].tolist()) == "b<|close|>"
    assert row.ids[row.trained][-1] in tokenizer.eos_token_ids


def test_a_models_two_templates_become_one(base):
    sources = {"default": "{{ messages[0].content }} \n", "tool_use": "  {% if messages %}\nT{% endif %}\n"}
    named = [{"name": name, "template": source} for name, source in sources.items()]
    Path("config.json").write_text(json.dumps({"chat_template": named}))
    built, messages = engine(base, "config.json"), chat("a")["messages"]
    for tools, source in ((None, sources["default"]), (calling()["tools"], sources["tool_use"])):
        alone = built.tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False)
        assert built.render(messages, tools) == alone


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "There is no template 'bad.jinja'"),
        (b"", "never reads `messages`"),
        (b"{{ messages }}\n{% for %}", "bad.jinja:2: not a Jinja template"),
        (b"{{ if .System }}{{ .System }}{{ end }}", "Ollama"),
        (b'{"model_type": "llama"}', "JSON with no chat_template"),
        ("{{ messages }}".encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_is_no_template_is_refused(content, cause):
    if content is not None:
        Path("bad.jinja").write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        find_template("bad.jinja")


def test_a_recipes_template_applies_only_to_a_model_without_one(base, model):
    assert recipe_template("chatml", resolve_model(str(base)))[0] == find_template("chatml")
    template, note = recipe_template("chatml", resolve_model(str(model)))
    assert template is None and "--chat-template chatml" in note
    assert "There is no template 'gone.jinja'" in recipe_template("gone.jinja", resolve_model(str(model)))[1]
    with pytest.raises(UsageError, match="There is no template"):
        recipe_template("gone.jinja", resolve_model(str(base)))


def test_a_copys_template_stands_in_only_for_a_recipes_missing_file(base):
    copy = freeze(write_jsonl(Path("t.jsonl"), chats(2)), **with_model(base, chat_template="chatml")).copy

    def notes(template):
        Path("r.yaml").write_text(json.dumps({"dataprep": {"chat_template": template}}))
        return " ".join(check(copy.path, config="r.yaml", **with_model(base)).notes)

    assert "There is no gone.jinja here" in notes("gone.jinja")
    assert "another template" in notes(OWN.read_text())
    assert "another template" in notes("Llama-3")


def test_a_turn_end_that_stops_nothing_is_reported_and_its_remedy_works(tmp_path, model):
    pasted = build_model(tmp_path / "pasted", stops=())
    assert list(turn_ends(load_tokenizer(resolve_model(str(pasted)), False))) == ["<|close|>"]
    assert warnings(pasted, train_on="assistant") == {"turn-end-printed"}
    assert check("t.jsonl", **with_model(pasted)).suggestion is None
    assert not warnings(pasted, chat_template=str(pasted))
    assert not warnings(pasted, [{"text": "No template applies."}])
    assert not warnings(model)


def test_control_tokens_that_the_vocabulary_lacks(model):
    assert warnings(model, chat_template="chatml") == {"control-token-missing", "turn-end-printed"}
    assert not warnings(model, chat_template="plain")


@pytest.mark.parametrize(("fault", "bits"), [("twins", None), ("twins", 4), ("zeros", None), (None, 4), (None, 3)])
def test_control_tokens_that_were_never_trained(base, fault, bits):
    folder = Path(shutil.copytree(base, "copy"))
    weights = {name: value.astype(mx.bfloat16) for name, value in mx.load(str(base / "model.safetensors")).items()}
    name = "lm_head" if fault == "twins" else "model.embed_tokens"
    matrix = weights[f"{name}.weight"]
    if fault:
        matrix[-len(NAMED_TOKENS) :] = matrix[-1] if fault == "twins" else 0
    if bits:
        parts = mx.quantize(matrix, group_size=32, bits=bits)
        weights |= {f"{name}.{part}": value for part, value in zip(("weight", "scales", "biases"), parts, strict=True)}
        config = json.loads((folder / "config.json").read_text()) | {"quantization": {"group_size": 32, "bits": bits}}
        (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    assert warnings(folder, chat_template="chatml") == ({"control-token-untrained"} if fault else set())
    assert not warnings(folder, chat_template="plain")


def test_a_newer_mlx_lm_may_rename_what_is_private(model, monkeypatch):
    from mlx_lm import tokenizer_utils, utils

    source = Path(tokenizer_utils.__file__).read_text()
    for name in ("_tokenizer", "_chat_template"):
        source = source.replace(f"self.{name}", f"self.{name}_renamed")
    renamed = {}
    exec(source[: source.index("class NewlineTokenizer")], renamed)
    monkeypatch.setattr(tokenizer_utils, "TokenizerWrapper", renamed["TokenizerWrapper"])
    assert check(write_jsonl(Path("t.jsonl"), chats(2)), **with_model(model, engine="fast")).engine == "fastokens"
    monkeypatch.delattr(utils, "load_tokenizer")
    with pytest.raises(ModelError, match="Install mlx-lm"):
        load_tokenizer(resolve_model(str(model)), False)
