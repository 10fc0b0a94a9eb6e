task: centernet
model: {name: resnet18_v1b, backbone: "hf:timm/resnet18.a1_in1k"}
data: {size: [288, 384], batch_size: 4, flip: true, shift: 0.06, zoom: 0.25, colour: 0.1}
loss: {name: region}
optimizer:
  name: adamw
  lr: 2e-3
  weight_decay: 0.01
  groups:
    heads.*.0.*: {lr_mult: 0.5}
    heads.0.2.*: {lr_mult: 2}
    heads.1.2.*: {lr_mult: 8}
schedule: cosine
trainer: {max_epochs: 16, by_epoch: false, warmup_t: 100, eval_period: 4, max_num_checkpoints: 1, checkpoint_period: 0, ema: 0.99}
