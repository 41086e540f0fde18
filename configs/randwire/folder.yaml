# A RandWire on your own class folders: add --data.root DIR.
model:
  class_path: lightning_autonet.RandWire
  init_args: {channels: 32, nodes: 12, lr: 0.005}
data:
  class_path: lightning_autonet.ImageDataModule
  init_args:
    augment: {shift: 0.1}  # add flip: true if mirroring keeps your classes apart
trainer:
  max_epochs: 30
