# A small RandWire on CIFAR-10, in a few minutes on a CPU.
model:
  class_path: lightning_autonet.RandWire
  init_args: {channels: 24, nodes: 4, operation: conv, head_relu: true, optimizer: muon, lr: 0.012}
generator:
  wiring: {class_path: lightning_autonet.WattsStrogatz, init_args: {k: 2}}
data:
  class_path: lightning_autonet.ImageDataModule
  init_args:
    dataset: cifar10
    batch_size: 128
    augment: {shift: 0.07, flip: true}
trainer:
  max_epochs: 5
