# The paper's regular regime, C=109, on ImageNet's class folders: add --data.root DIR. Needs GPUs.
model:
  class_path: lightning_autonet.RandWire
  init_args:
    regime: regular
    channels: 109
    dropout: 0.2
    edge_drop: 0.1
    label_smoothing: 0.1
    optimizer: momentum
    lr: 0.1
    weight_decay: 0.00001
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
  max_epochs: 100
