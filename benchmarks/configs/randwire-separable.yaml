# A small RandWire with the paper's operation, and with graphs that are large enough to damage.
model:
  class_path: lightning_autonet.RandWire
  init_args: {channels: 32, nodes: 8, lr: 0.008}
data:
  class_path: lightning_autonet.ImageDataModule
  init_args:
    dataset: cifar10
    augment: {shift: 0.07, flip: true}
trainer:
  max_epochs: 10
