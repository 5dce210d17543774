# Tool calls. The top level is mlx_lm.lora's own YAML file, and flags win over it.
model: mlx-community/Qwen3-4B-Instruct-2507-4bit  # its template must print tools, as Qwen's does
data: sample.jsonl  # messages with tool_calls, and their tools
max_seq_length: 2048
num_layers: -1  # all of them
learning_rate: 1e-4
grad_checkpoint: true

dataprep:
  type: auto
  train_on: assistant  # train every call and answer, and no prompt or result
  valid_size: 0.1
  order: prefix  # rows with the same tools share a batch, which computes them once
  fix: [null-padding, arguments-double-encoded]
  drop: [duplicate]
  deny: [secret, untrained-calls, undeclared-tools, schema-mismatch]  # these warnings stop the run
  epochs: 2
  keep_best: true
