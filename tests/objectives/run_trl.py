"""Writes TRL's loss and gradients for given token ids. test_preferences.py runs this with another Python."""

import json
import sys

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

GIVEN = json.loads(sys.argv[1])
PROMPTS, CHOSEN, REJECTED = GIVEN["prompts"], GIVEN["chosen"], GIVEN["rejected"]
ADAPTER = load_file("adapter.safetensors")


def lora_weight(model, name):
    path, _, matrix = name.rpartition(".lora_")
    return model.get_parameter(f"base_model.model.{path}.lora_{matrix.upper()}.default.weight")


def make_trainer(name, beta, gamma):
    def load():
        return AutoModelForCausalLM.from_pretrained(GIVEN["model"], dtype=torch.float32)

    targets = sorted({name.rpartition(".")[0] for name in ADAPTER})
    model = get_peft_model(load(), LoraConfig(r=2, lora_alpha=4, target_modules=targets))
    for weight, values in ADAPTER.items():
        lora_weight(model, weight).data = values.T.clone()
    kind, config, options = {
        "dpo": (DPOTrainer, DPOConfig, {}),
        "kto": (KTOTrainer, KTOConfig, {}),
        "orpo": (ORPOTrainer, ORPOConfig, {}),
        "simpo": (CPOTrainer, CPOConfig, {"loss_type": "simpo", "cpo_alpha": 0.0, "simpo_gamma": gamma}),
    }[name]
    # The trainer wants rows, though it is given its batch by hand.
    row = (
        {"prompt": "a", "completion": " b", "label": True}
        if name == "kto"
        else {"prompt": "a", "chosen": " b", "rejected": " c"}
    )
    return kind(
        model=model,
        args=config("trl", beta=beta, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], **options),
        train_dataset=Dataset.from_list([row] * 2),
        processing_class=AutoTokenizer.from_pretrained(GIVEN["model"], pad_token="<|eos|>"),
        **{"ref_model": load()} if name in ("dpo", "kto") else {},
    )


def loss_of(name, trainer):
    if name in ("dpo", "kto"):
        columns = {"prompt_ids": PROMPTS, "chosen_ids": CHOSEN, "rejected_ids": REJECTED, "label": GIVEN["labels"]}
        columns |= {"completion_ids": CHOSEN, "KL_completion_ids": CHOSEN[-1:] + CHOSEN[:-1]}
        return trainer.compute_loss(trainer.model, trainer.data_collator(Dataset.from_dict(columns).to_list()))
    batch = {}
    for side, answers in (("chosen", CHOSEN), ("rejected", REJECTED)):
        rows = list(zip(PROMPTS, answers, strict=True))
        batch[f"{side}_input_ids"] = padded([prompt + answer for prompt, answer in rows], 0)
        batch[f"{side}_attention_mask"] = padded([[1] * len(prompt + answer) for prompt, answer in rows], 0)
        batch[f"{side}_labels"] = padded([[-100] * len(prompt) + answer for prompt, answer in rows], -100)
    loss = trainer.compute_loss(trainer.model, batch)
    if name == "orpo":  # TRL's likelihood term counts the prompt, so it is exchanged for one that does not
        ids, whole = batch["chosen_input_ids"], batch["chosen_attention_mask"] == 1
        loss = loss - trainer.model(ids, labels=ids.where(whole, -100)).loss
        loss = loss + trainer.model(ids, labels=batch["chosen_labels"]).loss
    return loss


def padded(rows, value):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


for objective in GIVEN["objectives"]:
    trainer = make_trainer(**objective)
    loss = loss_of(objective["name"], trainer)
    loss.backward()
    gradients = {name: lora_weight(trainer.model, name).grad.T.numpy() for name in ADAPTER}
    np.savez(objective["name"], loss=loss.item(), **gradients)
