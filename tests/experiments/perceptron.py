"""A fourth kind of module, of which the package knows nothing."""

from matplotlib.figure import Figure
from torch import nn

from lightning_autonet import Method, Normalize, SupervisedModule, Trial


class Perceptron(SupervisedModule):
    kind = "Perceptron"

    def __init__(self, width: int = 32):
        super().__init__()
        self.save_hyperparameters()

    def build_network(self, spec):
        width, inputs = self.hparams.width, spec.example().numel()
        layers = [nn.Flatten(), nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, spec.num_classes)]
        return nn.Sequential(Normalize(spec), *layers)


class PerceptronMethod(Method):
    module = Perceptron

    def figures(self, model, data, folder):
        figure = Figure()
        figure.subplots().imshow(model.network[2].weight.detach().cpu())
        return {"First weights": figure}

    def baselines(self, trial, study, make):
        narrow = trial.config["model"] | {"init_args": {"width": 1}}
        return [Trial("narrow", trial.config | {"model": narrow})]
