# Plain text, for its style and words. The top level is mlx_lm.lora's own YAML file, and flags win over it.
model: HuggingFaceTB/SmolLM2-135M  # a base model; a chat model may get worse at following instructions
data: sample  # a folder of Markdown or text files
max_seq_length: 1024
batch_size: 1
num_layers: -1  # all of them
learning_rate: 5e-5
grad_checkpoint: true

dataprep:
  type: documents
  train_on: all
  valid_size: 0.1
  overflow: split  # a long document becomes several rows, all in one split
  drop: [duplicate]
  deny: [secret]  # this warning stops the run
  epochs: 2
  keep_best: true
