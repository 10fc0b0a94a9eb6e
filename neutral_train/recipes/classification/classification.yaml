# neutral-train train classification data.root=DIR
# DIR has a folder of images for each class. Or it has such folders under train/ and val/, or
# MXNet's .rec or .lst files.
task: classification
seed: 0

model:
  name: resnet18  # Up to resnet152. Also cnn, mlp, gluoncv, symbol, or your own FILE.py:FUNCTION.
  backbone: auto  # ImageNet weights from the Hugging Face Hub. Or a local file, or null.

data:
  name: auto
  size: auto  # The images' usual size, from 64 to 224. Or a side, or [height, width].
  batch_size: 32
  flip: true  # Not for things that a mirror changes, such as letters.
  zoom: 0.2
  shift: 0.08
  colour: 0.2

optimizer:
  name: adamw
  lr: 1e-3
  weight_decay: 0.05

schedule:
  name: cosine

trainer:
  max_epochs: 4
  min_updates: 200  # A small set gets more epochs.
  by_epoch: false  # The schedule counts updates.
  warmup_t: 30
  max_num_checkpoints: 2
  device: auto
