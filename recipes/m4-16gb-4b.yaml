# A 4B 4-bit model on a Mac with 16 GB. Not yet run on a Mac: the settings rest on the estimate alone.
#
#   mlx-dataprep check data -c recipes/m4-16gb-4b.yaml
#   mlx-dataprep train data -c recipes/m4-16gb-4b.yaml

model: mlx-community/Qwen3-4B-Instruct-2507-4bit
mask_prompt: true
max_seq_length: 2048

# One row at a time, four rows to an update.
batch_size: 1
grad_accumulation_steps: 4
grad_checkpoint: true

num_layers: 16
lora_parameters: {rank: 8, scale: 20.0, dropout: 0.0}
learning_rate: 1.0e-5
val_batches: 100
steps_per_eval: 400
save_every: 400

dataprep:
  epochs: 2
  machine: m4-16gb
