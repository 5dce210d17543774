# A text in, a label out. The top level is mlx_lm.lora's own YAML file, and flags win over it.
model: HuggingFaceTB/SmolLM2-135M-Instruct  # runs anywhere; on 16 GB, try mlx-community/Qwen3-4B-Instruct-2507-4bit
data: sample.csv  # columns text and label
max_seq_length: 512
num_layers: -1  # all of them
learning_rate: 1e-4

dataprep:
  type: classification  # other column names: map: [text=Subject, label=Queue]
  train_on: assistant  # train the label, and not the text
  valid_size: 0.15
  stratify: true  # every label in every split
  order: length  # less padding
  drop: [duplicate]
  deny: [secret, label-variant, label-in-prompt, unused-field]  # these warnings stop the run
  epochs: 3
  keep_best: true
