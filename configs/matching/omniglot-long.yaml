# Omniglot for fewer errors: longer training, wider episodes, and images compared in four turns.
model:
  class_path: lightning_autonet.MatchingNetwork
  init_args: {symmetric: true, four_turns: true, lr: 0.005}
data:
  class_path: lightning_autonet.EpisodicDataModule
  init_args:
    dataset: omniglot
    image_size: 32
    channels: 1
    rotations: true
    n_way: 20
    more_test_settings: [[5, 1], [5, 5], [20, 5]]
    train_way: 96
    train_query: 1
    train_episodes: 500
    val_episodes: 2000
    augment: {shift: 0.06, rotate: 7, zoom: 0.08, shear: 0.08}
trainer:
  max_epochs: 7
  check_val_every_n_epoch: 7
