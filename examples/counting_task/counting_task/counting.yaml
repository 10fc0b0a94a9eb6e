# neutral-train train counting
task: counting

model:
  width: 8

data:
  count: 1000  # Generated pictures to train on.

optimizer:
  name: adam
  lr: 3e-3

schedule: cosine

trainer:
  max_epochs: 8
  by_epoch: false
