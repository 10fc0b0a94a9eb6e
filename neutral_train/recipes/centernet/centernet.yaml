# neutral-train train centernet data.root=DIR
# DIR holds images with VOC, COCO, YOLO, labelme, CSV or .rec labels. Without it, shapes are generated.
task: centernet
seed: 0

model:
  name: resnet18_v1b
  backbone: hf:timm/resnet18.a1_in1k  # Or a local file, or null.
  frozen_stages: 1  # Keep the pretrained stem and first stage: steps are faster.
  shift_test: true  # Predict from four shifted views: better boxes, but slower.

data:
  size: auto  # Larger for small objects. Or a side, or [height, width], in multiples of 32.
  batch_size: 4
  flip: true  # Not for objects that a mirror changes, such as letters.
  zoom: 0.12
  shift: 0.06
  colour: 0.1
  paste: 6  # Copies of small objects. Not where an object's place decides its class.

loss:
  name: region

optimizer:
  name: adamw
  lr: 2e-3
  betas: [0.9, 0.99]
  weight_decay: 0.01
  groups:
    base_network.deconv: {lr_mult: 2}  # These layers are not pretrained.
    heads.*.0.*: {lr_mult: 0.5}  # At the full rate many of the heads' ReLUs die.
    heads.0.2.*: {lr_mult: 2}
    heads.1.2.*: {lr_mult: 8}  # Sizes are in cells, so this layer has far to grow.

schedule:
  name: cosine

trainer:
  max_epochs: 11
  min_updates: 800  # A small set gets more epochs.
  by_epoch: false  # The schedule counts updates.
  warmup_t: 100
  ema: 0.99
  eval_period: 3
  max_num_checkpoints: 2
  device: auto
