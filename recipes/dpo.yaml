# From supervised tuning through DPO to a verdict, on made-up pairs that prefer an answer to an evasion.
#   mlx-dataprep train -c recipes/dpo.yaml --objective sft --learning-rate 1e-4 --adapter-path sft
#   mlx-dataprep train -c recipes/dpo.yaml --resume-adapter-file sft/adapters.safetensors --adapter-path dpo
#   mlx-dataprep eval dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
num_layers: 2  # both runs must tune the same layers
batch_size: 2
learning_rate: 3e-5
steps_per_report: 4

rl: dpo
datasets:
  - path: recipes/data/evasions.jsonl
    type: chatml.intel
val_set_size: 0.25  # the same seed holds out the same pairs in both runs

dataprep:
  epochs: 1
  deny: [secret, untrained-calls]
