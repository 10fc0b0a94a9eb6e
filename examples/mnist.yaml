# neutral-train train examples/mnist.yaml data.root=FOLDER_WITH_IDX_FILES --backend torch
seed: 0

model:
  name: cnn

data:
  name: idx
  batch_size: 64

optimizer:
  name: adam
  lr: 2e-3

schedule:
  name: cosine

trainer:
  max_epochs: 5
  by_epoch: false  # The schedule counts updates.
  warmup_t: 50
  max_num_checkpoints: 2
