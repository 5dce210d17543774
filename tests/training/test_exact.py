from itertools import islice
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.tuner import trainer
from mlx_lm.tuner.datasets import CacheDataset, TextDataset
from runs import SCRIPTS, launched, read_record, run, train
from support import chat, chats, user, words, write_data

from mlx_dataprep.frozen.sequences import MaskedSequence, Sequences
from mlx_dataprep.objectives.objective import Objective
from mlx_dataprep.objectives.shapes import CheaperSteps
from mlx_dataprep.preflight.layout import Batching
from mlx_dataprep.trainer.batches import Batcher

SFT = Objective("sft")


def batcher_of(rows, masks, batching):
    sequences = Sequences.of(([MaskedSequence(*row)] for row in zip(rows, masks, strict=True)), batching.limit)
    return Batcher(sequences, SFT, batching)


def random_rows(lengths):
    random = np.random.default_rng(0)
    return [random.integers(1, 256, length) for length in lengths], [random.random(length) < 0.5 for length in lengths]


class Group:
    def __init__(self, rank, size):
        self.rank, self.size = lambda: rank, lambda: size


@pytest.mark.parametrize("group", [None, Group(0, 2), Group(1, 2)])
@pytest.mark.parity
def test_batches_are_the_stock_ones_with_a_mask(group):
    rows, masks = random_rows([70, 5, 33, 12, 32, 9, 40, 3, 100, 64, 7, 7, 20])
    stock = TextDataset([{"text": row.tolist()} for row in rows], None)
    stock.process = lambda row: (row["text"], 0)
    options = {"batch_size": 4, "max_seq_length": 80, "seed": 3, "comm_group": group}
    theirs = [tokens.tolist() for tokens, _ in trainer.iterate_batches(CacheDataset(stock), **options)]
    batcher = batcher_of(rows, masks, Batching(4, 80, ranks=group.size() if group else 1))
    np.random.seed(3)
    ours = [(batch.tokens.tolist(), batch.trained.tolist()) for batch in batcher.one_pass(group.rank() if group else 0)]
    assert [tokens for tokens, _ in ours] == theirs
    mask_of = {tuple(row[:80]): mask[:80].tolist() for row, mask in zip(rows, masks, strict=True)}
    for batch in ours:
        for tokens, trained in zip(*batch, strict=True):
            real = tuple(token for token in tokens if token)
            assert trained == mask_of[real] + [False] * (len(tokens) - len(real))


@pytest.mark.parity
def test_the_loss_equals_an_independent_calculation(model):
    network, _ = mlx_lm.load(str(model))
    rows, masks = random_rows([9, 30, 17, 50])
    costs = []
    for row, mask in zip(rows, masks, strict=True):
        logits = np.array(network(mx.array(row[None])), np.float64)[0]
        for place in range(1, min(len(row), 40)):
            if mask[place]:
                costs.append(np.log(np.exp(logits[place - 1]).sum()) - logits[place - 1, row[place]])
    (batch,) = batcher_of(rows, masks, Batching(4, 40)).one_pass()
    loss, figures = SFT.loss(network, batch)
    assert (loss.item(), figures["tokens"].item()) == (pytest.approx(np.mean(costs), rel=1e-5), len(costs))


@pytest.mark.parametrize("ranks", [1, 2])
def test_token_batches_train_each_row_once_a_pass_in_an_order_that_follows_the_seed(ranks):
    rows, masks = random_rows([70, 5, 33, 12, 32, 9, 40, 3, 100, 64, 7, 7, 20, 31, 30])
    batcher = batcher_of(rows, masks, Batching(4, 80, 100, ranks))

    def lines(seed, skipped_passes=0):
        found = []
        for rank in range(ranks):
            np.random.seed(seed)
            batches = batcher.training(rank)
            for tokens, trained, *_ in islice(
                batches, skipped_passes * len(batcher), (skipped_passes + 1) * len(batcher)
            ):
                assert tokens.size <= 100
                found += [
                    (t[t > 0].tolist(), m.nonzero()[0].tolist())
                    for t, m in zip(*map(np.array, (tokens, trained)), strict=True)
                ]
        return [line for line in found if line != ([], [])]

    expected = [(row[:80].tolist(), mask[:80].nonzero()[0].tolist()) for row, mask in zip(rows, masks, strict=True)]
    assert sorted(lines(0)) == sorted(lines(0, skipped_passes=1)) == sorted(expected)
    assert lines(0, skipped_passes=1) != lines(0) == lines(0) != lines(1)


@pytest.mark.parametrize("batch_tokens", [None, 100])
def test_lean_batches_give_the_full_loss_and_add_no_compiled_shape(model, batch_tokens):
    network, _ = mlx_lm.load(str(model))
    rows, passes = random_rows([70, 5, 33, 12, 32, 9, 30, 3, 10, 31, 7, 7]), []
    for lean in (False, True):
        np.random.seed(0)
        batcher = batcher_of(*rows, Batching(4, 80, batch_tokens, steps=CheaperSteps(lean)))
        passes.append(list(islice(batcher.training(), len(batcher))))
    for full, lean in zip(*passes, strict=True):
        assert SFT.loss(network, lean)[0].item() == pytest.approx(SFT.loss(network, full)[0].item())
    shapes = {(batch.tokens.shape, batch.positions.shape) for batch in passes[1]}
    assert len(shapes) == len({batch.tokens.shape for batch in passes[0]})


def answer(model, adapter, question):
    network, tokenizer = mlx_lm.load(str(model), adapter_path=adapter)
    prompt = tokenizer.apply_chat_template([user(question)], add_generation_prompt=True)
    return mlx_lm.generate(network, tokenizer, prompt, max_tokens=8)


@pytest.mark.slow
def test_an_answer_in_a_first_turn_is_learnt_only_with_the_exact_mask(model):
    write_data(Path("data"), train=[chat("amber?", "otter pearl", f"{n} {words(2, n)}", "zinc") for n in range(8)])
    settings = {"fine_tune_type": "full", "iters": 60, "batch_size": 1, "learning_rate": 5e-3}
    launched(model, train_on="assistant", adapter_path="exact", **settings)
    launched(model, mask_prompt=True, adapter_path="stock", **settings)
    assert answer(model, "exact", "amber?") == "otter pearl"
    assert "otter" not in answer(model, "stock", "amber?")


@pytest.mark.slow
def test_a_dora_adapter_is_tested_and_fuses(model):
    """The valid and test rows are scored by the same mask, and the trial changes nothing."""
    write_data(Path("data"), train=chats(8), valid=chats(4, 50), test=chats(4, 70))
    flags = ["--fine-tune-type", "dora", "--grad-checkpoint", "--iters", 4, "--learning-rate", 1e-3, "--trial"]
    train(model, "data", "--train-on", "last", "--train", "--test", *flags)
    record = read_record("adapters")
    fused = run([SCRIPTS / "mlx_lm.fuse", "--model", model, "--adapter-path", "adapters", "--save-path", "fused"])
    assert fused.returncode == 0, fused.stderr
    (batch,) = Batcher(Sequences.open(Path(record["settings"]["data"]), "test"), SFT, Batching(4, 2048)).one_pass()
    assert SFT.loss(mlx_lm.load("fused")[0], batch)[0].item() == pytest.approx(record["test_loss"], rel=1e-4)
    assert SFT.loss(mlx_lm.load(str(model))[0], batch)[0].item() > record["test_loss"] + 0.05
