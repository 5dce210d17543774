"""The trainer's process, one for each rank.

`child` verifies the data and the model, and starts `mlx_lm.lora`, whose own code loads the model, adds the LoRA layers
and builds the optimizer. `seam` takes over where it would train: `session` prepares the steps and batches, and `loop`
runs them. On rank 0, `guard` decides what reaches the adapter's folder.
"""
