# C=78 with 32 nodes a stage on CIFAR-10, with the paper's optimizer. Needs a GPU.
model:
  class_path: lightning_autonet.RandWire
  init_args: {regime: compact, channels: 78, optimizer: momentum, lr: 0.1, weight_decay: 0.0005}
data:
  class_path: lightning_autonet.ImageDataModule
  init_args:
    dataset: cifar10
    batch_size: 128
    augment: {shift: 0.125, flip: true}
trainer:
  max_epochs: 100
