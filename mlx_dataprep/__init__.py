"""Check, freeze and guard fine-tuning data for mlx_lm.lora."""
