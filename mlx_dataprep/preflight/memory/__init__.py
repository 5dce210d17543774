"""Estimates the peak memory and the arithmetic of one training step, from a model's config alone.

`Estimator` is the whole interface: `blueprint` describes the tuned model, `refusals` names the cheaper steps that it
cannot take, and `cost` prices one step. All are cached.

How a step is priced:

1. `lazy_model` builds the model, quantizes it and adds the LoRA layers as mlx-lm would. MLX is lazy, so no weight is
   ever allocated.
2. `trace` runs one step of the trainer under `mx.export_function`, which lists every operation with its shapes and
   computes nothing. `graph` holds that list. The trace always uses the CPU device, so a Mac and Linux get one graph.
3. A Mac's GPU fuses attention, the loss, norms and RoPE, and MLX cannot export all of those kernels. For a Metal
   plan, `kernels` traces placeholders and turns each into one operation with the real kernel's inputs and outputs.
   `gated_delta` does the same for that recurrence's kernel, and for mlx-lm's loop over its tokens.
4. `replay` walks the graph in the order in which MLX would run it, and counts the bytes that are alive.
"""

from mlx_dataprep.preflight.memory.estimator import Estimator
from mlx_dataprep.preflight.memory.specs import Blueprint, Cost, Step, Tuning

__all__ = ["Blueprint", "Cost", "Estimator", "Step", "Tuning"]
