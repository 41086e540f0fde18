# Search a recurrent cell on your own text file or folder: add --data.root PATH.
model:
  class_path: lightning_autonet.ENASSearch
  init_args:
    space:
      class_path: lightning_autonet.RecurrentSpace
      init_args: {nodes: 7, hidden_size: 64, output_bias: true}
    controller_every: 50
    controller_updates: 4
    lr: 0.008
    max_grad_norm: 0.5
data:
  class_path: lightning_autonet.TextDataModule
  init_args: {window: 20}
trainer:
  max_epochs: 4
retrain:
  model:
    build_with: {hidden_size: 200, input_dropout: 0.3, output_dropout: 0.3}
    lr: 0.008
    weight_decay: 0.1
    max_grad_norm: 0.5
  trainer:
    max_epochs: 12
