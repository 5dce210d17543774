# DPO on pairs, or KTO on labelled answers. The top level is mlx_lm.lora's own YAML file, and flags win over it.
# To start from a supervised run, add its num_layers and: resume_adapter_file: DIR/adapters.safetensors
model: HuggingFaceTB/SmolLM2-135M-Instruct  # runs anywhere; on 16 GB, try mlx-community/Qwen3-4B-Instruct-2507-4bit
data: sample.jsonl  # prompt, chosen and rejected; or prompt, completion and label
max_seq_length: 2048
batch_size: 2
num_layers: -1  # all of them
learning_rate: 1e-5
grad_checkpoint: true

dataprep:
  type: auto
  objective: dpo  # or orpo, simpo; kto for labelled answers
  valid_size: 0.1
  drop: [duplicate]
  deny: [secret]  # this warning stops the run
  epochs: 1
  keep_best: true
