# 20-way 1-shot on unseen characters, drawn in matplotlib's typefaces; no download.
model:
  class_path: lightning_autonet.MatchingNetwork
  init_args: {symmetric: true, lr: 0.005}
data:
  class_path: lightning_autonet.EpisodicDataModule
  init_args:
    dataset: glyphs
    n_way: 20
    train_way: 64
    train_query: 1
    augment: {shift: 0.04, rotate: 4, zoom: 0.08, shear: 0.1}
trainer:
  max_epochs: 6
