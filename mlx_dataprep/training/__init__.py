"""The supervising process of a run.

`launch` builds a run from what was checked, and `resume` and `trial` prepare it. `supervisor` sends its `Job` to one
trainer process for each rank, and keeps the record. `sweep` does that for several candidates, and `stock` for the
unmodified `mlx_lm.lora`.
"""
