# Conv-4 with full-context embeddings on miniImageNet's CSV lists and images: add --data.root DIR. Needs a GPU.
model:
  class_path: lightning_autonet.MatchingNetwork
  init_args: {full_context: true, lr: 0.001}
data:
  class_path: lightning_autonet.EpisodicDataModule
  init_args:
    dataset: mini-imagenet
    image_size: 84
    channels: 3
    n_way: 5
    n_query: 15
    more_test_settings: [[5, 5]]
    episodes_per_batch: 2
    train_episodes: 1000
    val_episodes: 600
    augment: {shift: 0.1, flip: true}
trainer:
  max_epochs: 60
