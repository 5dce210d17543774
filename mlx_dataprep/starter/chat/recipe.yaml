# Conversations. The top level is mlx_lm.lora's own YAML file, and flags win over it.
model: HuggingFaceTB/SmolLM2-135M-Instruct  # runs anywhere; on 16 GB, try mlx-community/Qwen3-4B-Instruct-2507-4bit
data: sample.jsonl  # messages, Alpaca, ShareGPT, or a service's export
max_seq_length: 2048
num_layers: -1  # all of them
learning_rate: 1e-4
grad_checkpoint: true

dataprep:
  type: auto
  train_on: assistant  # train every answer, and no prompt
  valid_size: 0.1
  overflow: split  # a long conversation becomes several rows
  order: length  # less padding
  drop: [duplicate]
  deny: [secret, unused-field, untemplated-chat]  # these warnings stop the run
  epochs: 2
  keep_best: true
