# Search a recurrent cell on the prose of Python's manual; no download.
model:
  class_path: lightning_autonet.ENASSearch
  init_args:
    space:
      class_path: lightning_autonet.RecurrentSpace
      init_args: {nodes: 5, hidden_size: 64}
    controller_every: 20
    controller_updates: 2
    lr: 0.008
    max_grad_norm: 0.5
data:
  class_path: lightning_autonet.TextDataModule
  init_args: {dataset: pydoc, window: 20}
trainer:
  max_epochs: 4
retrain:
  model:
    build_with: {hidden_size: 128, input_dropout: 0.3, output_dropout: 0.3}
    lr: 0.008
    weight_decay: 0.1
    max_grad_norm: 0.5
  trainer:
    max_epochs: 10
