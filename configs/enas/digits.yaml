# Search the micro space on scikit-learn's handwritten digits; no download.
model:
  class_path: lightning_autonet.ENASSearch
  init_args:
    space:
      class_path: lightning_autonet.MicroSpace
      init_args: {layers: 3, channels: 8, nodes: 3}
    controller_updates: 4
    candidates: 30
data:
  class_path: lightning_autonet.ImageDataModule
  init_args:
    dataset: digits
    augment: {shift: 0.06, rotate: 10, zoom: 0.1}
trainer:
  max_epochs: 15
retrain:
  model:
    build_with: {channels: 16}
    label_smoothing: 0.1
    lr: 0.005
  trainer:
    max_epochs: 20
    check_val_every_n_epoch: 5
