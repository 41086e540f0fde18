# Conv-4 on Omniglot with the Vinyals split, tested in the paper's four settings.
model:
  class_path: lightning_autonet.MatchingNetwork
  init_args: {backbone: conv4_ceil, symmetric: true, scale: 32, optimizer: muon, lr: 0.006, lr_warmup: 0.05}
data:
  class_path: lightning_autonet.EpisodicDataModule
  init_args:
    dataset: omniglot
    image_size: 28
    channels: 1
    rotations: true
    n_way: 20
    more_test_settings: [[5, 1], [5, 5], [20, 5]]
    train_way: 64
    train_query: 1
    train_episodes: 800
    val_episodes: 500
    augment: {shift: 0.07, rotate: 10, zoom: 0.12, shear: 0.12}
trainer:
  max_epochs: 2
