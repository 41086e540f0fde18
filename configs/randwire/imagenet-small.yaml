# The paper's small regime, C=78, on ImageNet's class folders: add --data.root DIR. Needs GPUs.
model:
  class_path: lightning_autonet.RandWire
  init_args:
    regime: small
    channels: 78
    dropout: 0.0
    edge_drop: 0.0
    label_smoothing: 0.1
    optimizer: momentum
    lr: 0.1
    weight_decay: 0.00005
    lr_warmup: 0.0
data:
  class_path: lightning_autonet.ImageDataModule
  init_args:
    batch_size: 256  # on each device: divide it by their number
    image_size: 224
    channels: 3
    resized_crop: true
    augment: {flip: true}
    test_fraction: 0.0  # ImageNet is reported on val/
trainer:
  max_epochs: 250
