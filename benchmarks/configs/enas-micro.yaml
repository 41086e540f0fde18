# A small micro search with AdamW and the default derivation.
model:
  class_path: lightning_autonet.ENASSearch
  init_args:
    space:
      class_path: lightning_autonet.MicroSpace
      init_args: {layers: 2, channels: 12, nodes: 3}
    controller_updates: 8
data:
  class_path: lightning_autonet.ImageDataModule
  init_args:
    augment: {shift: 0.1}
trainer:
  max_epochs: 10
retrain:
  model:
    build_with: {layers: 3, channels: 24}
    label_smoothing: 0.1
    lr: 0.005
  trainer:
    max_epochs: 30
