# The macro search on CIFAR-10 with the settings of the authors' scripts. Needs a GPU.
model:
  class_path: lightning_autonet.ENASSearch
  init_args:
    space:
      class_path: lightning_autonet.MacroSpace
      init_args: {layers: 12, channels: 36, dropout: 0.1}
    controller:
      tanh_constant: 1.5
      lr: 0.001
      bias_lr: 0.0
      samples: 20
      advantage: moving
      entropy_weight: 0.0001
    controller_updates: 50
    uniform_warmup: 0.0
    reward: accuracy
    cost_tolerance: null
    finalists: 10
    race: 0.0
    optimizer: nesterov
    lr: 0.05
    weight_decay: 0.0005  # twice the authors' factor on the sum of squares
    schedule: restarts
    lr_warmup: 0.0
    min_lr: 0.0005
data:
  class_path: lightning_autonet.ImageDataModule
  init_args:
    dataset: cifar10
    batch_size: 128
    augment: {shift: 0.125, flip: true}
trainer:
  max_epochs: 310
retrain:
  model:
    build_with: {channels: 96, dropout: 0.5}
    optimizer: nesterov
    lr: 0.05
    weight_decay: 0.0004
    schedule: restarts
    lr_warmup: 0.0
    min_lr: 0.001
  data:
    batch_size: 100
    val_fraction: 0.0
  trainer:
    max_epochs: 310
