# The recurrent search on Penn Treebank with the settings of the authors' corrected scripts. Needs a GPU.
model:
  class_path: lightning_autonet.ENASSearch
  init_args:
    space:
      class_path: lightning_autonet.RecurrentSpace
      init_args:
        nodes: 12
        hidden_size: 200
        word_dropout: 0.1
        input_dropout: 0.8  # the scripts' 0.2 on embeddings, then 0.75 on inputs
        state_dropout: 0.25
        output_dropout: 0.75
        slowness_penalty: 1.0
        favour_chains: true
    controller:
      temperature: 5.0
      tanh_constant: 2.25
      lr: 0.00005
      bias_lr: 0.0
      beta1: 0.9
      eps: 1.0e-8
      samples: 10
      advantage: moving
      baseline_decay: 0.999
      entropy_weight: 0.00001
    controller_updates: 25
    uniform_warmup: 0.0
    reward: accuracy
    cost_tolerance: null
    finalists: 10
    race: 0.0
    optimizer: sgd
    lr: 20.0
    weight_decay: 1.6e-6  # twice the authors' factor on the sum of squares
    schedule: constant
    lr_warmup: 0.0
    max_grad_norm: 0.1
data:
  class_path: lightning_autonet.TextDataModule
  init_args: {dataset: ptb, batch_size: 128, window: 35}
trainer:
  max_epochs: 600
retrain:
  model:
    build_with:
      hidden_size: 800
      word_dropout: 0.125
      input_dropout: 0.773
      state_dropout: 0.225
      slowness_penalty: 0.0
      activation_penalty: 0.7
    average_from: 0.1
    optimizer: sgd
    lr: 20.0
    weight_decay: 1.6e-6
    schedule: constant
    lr_warmup: 0.0
    max_grad_norm: 0.25
  data:
    batch_size: 64
  trainer:
    max_epochs: 3000
