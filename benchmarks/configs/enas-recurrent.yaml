# A small recurrent search with the paper's output layer: no bias, and a softmax over every word.
model:
  class_path: lightning_autonet.ENASSearch
  init_args:
    space:
      class_path: lightning_autonet.RecurrentSpace
      init_args:
        {nodes: 7, hidden_size: 64, word_dropout: 0.0, input_dropout: 0.1, state_dropout: 0.05, output_dropout: 0.1}
    controller_every: 50
    controller_updates: 2
    lr: 0.008
    max_grad_norm: 0.5
data:
  class_path: lightning_autonet.TextDataModule
  init_args: {dataset: ptb, batch_size: 32, window: 20}
trainer:
  max_epochs: 1
retrain:
  model:
    build_with: {hidden_size: 160, output_dropout: 0.15}
    lr: 0.008
    weight_decay: 0.1
    lr_warmup: 0.02
    max_grad_norm: 0.5
  trainer:
    max_epochs: 2
