# The best part of a pretrained network for your photos: add --data.root DIR, and perhaps --model.max_latency_ms MS.
model:
  class_path: lightning_autonet.ENASSearch
  init_args:
    space:
      class_path: lightning_autonet.PretrainedSpace
      init_args: {backbone: mobilenetv3_large_100.ra_in1k}
    controller: {samples: 8, bias_lr: 0.2}
    controller_updates: 1
    uniform_warmup: 0.1
    candidates: 16
    finalists: 3
    race: 0.05
    lr_warmup: 0.1
data:
  class_path: lightning_autonet.ImageDataModule
  init_args:
    batch_size: 32
    augment: {shift: 0.1, flip: true}  # set flip to false if mirroring can change a class
trainer:
  max_epochs: null  # this, the next and the image sizes follow from the data
retrain:
  model:
    label_smoothing: 0.1
  trainer:
    max_epochs: null
