# A real fine-tune that is short enough for a CPU. scripts/quickstart.sh runs it.
# On a Mac, add --epochs 5 and the model learns to answer as Pip.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: mlx_dataprep/starter/data
adapter_path: adapters/quickstart
mask_prompt: true
max_seq_length: 512
batch_size: 1
num_layers: 2
learning_rate: 3e-4
iters: 4
steps_per_report: 1
val_batches: 1

dataprep:
  overwrite: true
