"""Decides whether a fine-tune worked, in stages.

rows      `held_out` reads them, `training_rows` finds those that were trained on, `related_rows` groups them
answers   `samples` makes the prompts; `measuring` runs a model, `answer_files` and `endpoint` ask elsewhere
scores    `tasks` names the task, `scorers` read the stored answers, `grading` makes metrics of their scores
verdict   `statistics` compares; `verdict`, `fused`, `side_effects`, `requirements` and `ranking` judge
"""
