# A W&B grid over RandWire's generators and graph seeds: `wandb sweep sweeps/randwire.yaml`, then `wandb agent ID`.
project: randwire-generators
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  generator.wiring:
    values:
      - "{class_path: WattsStrogatz, init_args: {k: 4, p: 0.0}}"
      - "{class_path: WattsStrogatz, init_args: {k: 4, p: 0.75}}"
      - "{class_path: WattsStrogatz, init_args: {k: 6, p: 0.25}}"
      - "{class_path: ErdosRenyi, init_args: {p: 0.2}}"
      - "{class_path: ErdosRenyi, init_args: {p: 0.4}}"
      - "{class_path: BarabasiAlbert, init_args: {m: 2}}"
      - "{class_path: BarabasiAlbert, init_args: {m: 5}}"
  generator.seed:
    values: [0, 1, 2]
command:
  - lightning-autonet
  - run
  - --config=randwire/cifar10-small
  - --model.nodes=16
  - --model.operation=separable
  - --wandb=randwire-generators
  - ${args}
