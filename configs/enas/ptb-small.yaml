# A small recurrent cell on Penn Treebank, searched and retrained in a few minutes on a CPU.
model:
  class_path: lightning_autonet.ENASSearch
  init_args:
    space:
      class_path: lightning_autonet.RecurrentSpace
      init_args:
        nodes: 5
        hidden_size: 64
        word_dropout: 0.0
        input_dropout: 0.1
        state_dropout: 0.0
        output_dropout: 0.1
        output_bias: true
        sampled_words: 800
    controller_every: 20
    controller_updates: 1
    candidates: 16
    finalists: 3
    race: 0.05
    lr: 0.008
    max_grad_norm: 0.5
data:
  class_path: lightning_autonet.TextDataModule
  init_args: {dataset: ptb, batch_size: 32, window: 20}
trainer:
  max_epochs: 1
  limit_train_batches: 0.3
retrain:
  model:
    build_with: {hidden_size: 208, output_dropout: 0.15, sampled_words: 1400}
    lr: 0.007
    weight_decay: 0.1
    lr_warmup: 0.02
    max_grad_norm: 0.5
  trainer:
    max_epochs: 2
    check_val_every_n_epoch: 2
