# Search the micro space on your own class folders: add --data.root DIR.
model:
  class_path: lightning_autonet.ENASSearch
  init_args:
    space:
      class_path: lightning_autonet.MicroSpace
      init_args: {layers: 2, channels: 12, nodes: 3}
    controller_updates: 10
    candidates: 24
    finalists: 4
    race: 0.05
    optimizer: muon
    lr: 0.02
data:
  class_path: lightning_autonet.ImageDataModule
  init_args:
    batch_size: 32
    min_epoch_images: 1600
    augment: {shift: 0.1}  # add flip: true if mirroring keeps your classes apart
trainer:
  max_epochs: 4
retrain:
  model:
    build_with: {layers: 3, channels: 16}
    label_smoothing: 0.1
    optimizer: muon
    lr: 0.03
  trainer:
    max_epochs: 13
