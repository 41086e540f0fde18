# An overlay: a frozen ImageNet ResNet-18 from timm in place of Conv-4, tested untrained. Give it after matching/folder.
model:
  init_args: {backbone: timm/resnet18.a1_in1k, pretrained: true, freeze_backbone: true}
data:
  init_args: {image_size: null}
trainer:
  max_epochs: 1
