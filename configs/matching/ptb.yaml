# The one-shot language task on Penn Treebank: which of five unseen words fills the blank.
model:
  class_path: lightning_autonet.MatchingNetwork
  init_args: {backbone: words, symmetric: true, scale: 10.0, lr: 0.02, weight_decay: 0.6}
data:
  class_path: lightning_autonet.EpisodicDataModule
  init_args:
    dataset: ptb
    n_way: 5
    n_query: 1
    more_test_settings: [[5, 2], [5, 3]]
    train_way: 256
    train_query: 2
    train_shot: 2
    train_episodes: 200
    val_episodes: 4000
    test_episodes: 10000
trainer:
  max_epochs: 3
