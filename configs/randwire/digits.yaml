# A small RandWire on scikit-learn's handwritten digits; no download.
model:
  class_path: lightning_autonet.RandWire
  init_args: {channels: 24, nodes: 12, lr: 0.005}
data:
  class_path: lightning_autonet.ImageDataModule
  init_args:
    dataset: digits
    augment: {shift: 0.06, rotate: 10, zoom: 0.1}
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 5
