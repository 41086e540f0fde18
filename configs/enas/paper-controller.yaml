# An overlay: the paper's 100-unit LSTM in place of the scripts' 64. Give it as a second --config.
model:
  init_args:
    controller:
      hidden_size: 100
