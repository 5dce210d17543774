"""Every setting of `mlx_lm.lora`, with its default. A parity test compares this with the installed parser."""

from dataclasses import dataclass
from typing import Any, Literal

from mlx_dataprep.settings.fields import Role, setting

DATA = "Data and model"
TRAINER = "mlx_lm.lora"
OPTIMIZERS = ("adam", "adamw", "muon", "sgd", "adafactor")


@dataclass(frozen=True)
class Trainer:
    model: str | None = setting(None, "A model on the Hub, or a local folder.", DATA, metavar="MODEL")
    data: str | None = setting(None, "The same as the DATA argument.", DATA, metavar="DATA")
    mask_prompt: bool = setting(False, "Train on the last answer only, with mlx-lm's own mask.", DATA, role=Role.TOKENS)
    max_seq_length: int = setting(2048, "The most tokens in a row.", DATA, least=2, role=Role.TOKENS)
    batch_size: int = setting(4, "Rows in a batch.", DATA, least=1)
    trust_remote_code: bool = setting(False, "Let the model's own Python code run.", DATA)

    train: bool = setting(False, "Implied unless only --test is given.", TRAINER)
    test: bool = setting(False, "Evaluate on the test split.", TRAINER)
    fine_tune_type: Literal["lora", "dora", "full"] = setting(
        "lora", "What to tune.", TRAINER, role=Role.RESUME | Role.SWEEP
    )
    optimizer: Literal["adam", "adamw", "muon", "sgd", "adafactor"] = setting(
        "adam", "The optimizer.", TRAINER, role=Role.SWEEP
    )
    num_layers: int = setting(16, "Layers to tune, from the top; -1 for all.", TRAINER, role=Role.RESUME | Role.SWEEP)
    iters: int = setting(1000, "Batches to train on.", TRAINER, least=1)
    learning_rate: float = setting(1e-5, "The learning rate.", TRAINER, least=0, role=Role.SWEEP)
    grad_accumulation_steps: int = setting(1, "Batches per update.", TRAINER, least=1, role=Role.SWEEP)
    grad_checkpoint: bool = setting(False, "Recompute activations to save memory.", TRAINER)
    val_batches: int = setting(25, "Batches per validation; -1 for all.", TRAINER, least=-1)
    test_batches: int = setting(500, "Batches in the test; -1 for all.", TRAINER, least=-1)
    steps_per_report: int = setting(10, "Batches between loss reports.", TRAINER, least=1)
    steps_per_eval: int = setting(200, "Batches between validations.", TRAINER, least=1)
    save_every: int = setting(100, "Batches between checkpoints.", TRAINER, least=1)
    adapter_path: str = setting("adapters", "Where the adapter goes.", TRAINER, metavar="DIR")
    resume_adapter_file: str | None = setting(None, "Start from these weights.", TRAINER, metavar="FILE")
    clear_cache_threshold: int = setting(0, "Clear MLX's cache above this size.", TRAINER, size=True)
    report_to: str | None = setting(None, "Logging services, such as wandb.", TRAINER)
    project_name: str | None = setting(None, "The project's name there.", TRAINER)
    seed: int = setting(0, "The trainer's seed.", TRAINER, least=0, most=2**32 - 1)

    optimizer_config: dict[str, Any] = setting(
        {name: {} for name in OPTIMIZERS}, "Arguments for each optimizer.", TRAINER, flag=False
    )
    lr_schedule: dict[str, Any] | None = setting(None, "name, arguments, warmup, warmup_init.", TRAINER, flag=False)
    lora_parameters: dict[str, Any] = setting(
        {"rank": 8, "dropout": 0.0, "scale": 20.0}, "rank, scale, dropout, keys.", TRAINER, flag=False
    )
    hf_dataset: Any = setting(None, "Hub datasets to fetch, check and freeze.", TRAINER, flag=False)
    prompt_feature: str = setting("prompt", "The prompt's key.", TRAINER, flag=False, role=Role.TOKENS)
    completion_feature: str = setting("completion", "The completion's key.", TRAINER, flag=False, role=Role.TOKENS)
    chat_feature: str = setting("messages", "The conversation's key.", TRAINER, flag=False, role=Role.TOKENS)
    text_feature: str = setting("text", "The text's key.", TRAINER, flag=False, role=Role.TOKENS)

    @property
    def trains(self) -> bool:
        return self.train or not self.test
