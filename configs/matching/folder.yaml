# Few-shot learning on your own class folders, tested on held-out classes: add --data.root DIR.
model:
  class_path: lightning_autonet.MatchingNetwork
  init_args: {symmetric: true}
data:
  class_path: lightning_autonet.EpisodicDataModule
  init_args:
    image_size: 48
    n_query: 1  # so that two images a class are enough
    episodes_per_batch: 8
    train_episodes: 800
    val_episodes: 1000
    augment: {shift: 0.1}
trainer:
  max_epochs: 15
