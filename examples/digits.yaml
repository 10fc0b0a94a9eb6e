# neutral-train train examples/digits.yaml --backend torch
# neutral-train train examples/digits.yaml --backend mxnet
seed: 0

model:
  name: cnn
  dropout: 0.25

data:
  name: digits
  batch_size: 32

optimizer:
  name: sgd
  lr: 0.05
  momentum: 0.9
  weight_decay: 1e-4

schedule:
  name: cosine

trainer:
  max_epochs: 10
  by_epoch: false  # The schedule counts updates.
  warmup_t: 45
  max_num_checkpoints: 2
