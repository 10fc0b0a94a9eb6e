# neutral-train train examples/centernet.yaml data.root=FOLDER_OF_LABELLED_IMAGES
# With GluonCV's own targets and loss. `neutral-train train centernet` is the better start.
task: centernet
seed: 0

model:
  name: resnet18_v1b
  backbone: hf:timm/resnet18.a1_in1k  # Or a local file, or null.

data:
  size: [288, 384]  # Height and width, in multiples of 32.
  batch_size: 4
  flip: true  # Not for objects that a mirror changes, such as letters.
  shift: 0.06  # Small objects are placed well only if they have been seen in many places.

loss:
  size_weight: 0.05

optimizer:
  name: adamw
  lr: 2e-3
  weight_decay: 0.01
  groups:
    heads.*.0.*: {lr_mult: 0.5}  # At the full rate many of the heads' ReLUs die.
    heads.0.2.*: {lr_mult: 2}
    heads.1.2.*: {lr_mult: 8}  # Sizes are in cells, so this layer has far to grow.

schedule:
  name: cosine

trainer:
  max_epochs: 16
  by_epoch: false  # The schedule counts updates.
  warmup_t: 100
  eval_period: 4
  max_num_checkpoints: 2
  device: auto
