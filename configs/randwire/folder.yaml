# A RandWire on your own class folders: add --data.root DIR.
# A few thousand images favour small graphs of full convolutions. With many more, raise channels and nodes.
model:
  class_path: lightning_autonet.RandWire
  init_args:
    channels: 24
    nodes: 4
    operation: conv
    head_relu: true
    dropout: 0.2
    optimizer: muon
    lr: 0.02
    weight_decay: 0.1
generator:
  wiring: {class_path: lightning_autonet.WattsStrogatz, init_args: {k: 2}}
data:
  class_path: lightning_autonet.ImageDataModule
  init_args:
    batch_size: 32
    min_epoch_images: 1600
    augment: {shift: 0.1}  # add flip: true if mirroring keeps your classes apart
trainer:
  max_epochs: 16
