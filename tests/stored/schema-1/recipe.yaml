data: rows.jsonl
mask_prompt: true
batch_size: 1
num_layers: 2
iters: 2
dataprep:
  valid_size: 2
  drop: [invalid-json]
