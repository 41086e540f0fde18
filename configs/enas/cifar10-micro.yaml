# The micro search on CIFAR-10 with the settings of the authors' scripts, and cutout. Needs a GPU.
model:
  class_path: lightning_autonet.ENASSearch
  init_args:
    space:
      class_path: lightning_autonet.MicroSpace
      init_args: {layers: 6, channels: 20, nodes: 5, dropout: 0.1, favour_convolutions: true}
    controller:
      tanh_constant: 1.1
      op_tanh_constant: 0.44
      lr: 0.0035
      bias_lr: 0.0
      samples: 10
      advantage: moving
      entropy_weight: 0.0001
    controller_updates: 30
    uniform_warmup: 0.0
    reward: accuracy
    cost_tolerance: null
    finalists: 10
    race: 0.0
    optimizer: nesterov
    lr: 0.05
    weight_decay: 0.0002  # twice the authors' factor on the sum of squares
    schedule: restarts
    lr_warmup: 0.0
    min_lr: 0.0005
data:
  class_path: lightning_autonet.ImageDataModule
  init_args:
    dataset: cifar10
    batch_size: 160
    augment: {shift: 0.125, flip: true}
trainer:
  max_epochs: 150
retrain:
  model:
    build_with: {layers: 15, channels: 36, dropout: 0.2, drop_path: 0.4, auxiliary: true}
    optimizer: nesterov
    lr: 0.05
    weight_decay: 0.0004
    schedule: restarts
    lr_warmup: 0.0
    min_lr: 0.0001
  data:
    batch_size: 144
    val_fraction: 0.0
    augment: {shift: 0.125, flip: true, cutout: 0.5}
  trainer:
    max_epochs: 630
