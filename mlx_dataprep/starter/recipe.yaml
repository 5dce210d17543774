# Run it with: mlx-dataprep train -c recipe.yaml
# The top level is mlx_lm.lora's own YAML file. Flags win over it.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data
adapter_path: adapters
mask_prompt: true
max_seq_length: 512
batch_size: 1
num_layers: 2
learning_rate: 3e-4

# Just enough to see it work, even on a CPU. To teach the model the sample, add --epochs 5.
iters: 4
steps_per_report: 1
val_batches: 1

dataprep:
  overflow: error  # or drop, truncate, split
