model: model
data: data
num_layers: 1
batch_size: 2
iters: 8
save_every: 4
steps_per_report: 1
learning_rate: 1e-3
lora_parameters: {rank: 2, scale: 20.0, dropout: 0.0}
dataprep:
  train_on: assistant
