"""The LSTM that samples architectures, and the REINFORCE loss that teaches it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_autonet.core.devices import sent_to
from lightning_autonet.core.errors import InputError, require_at_least, require_between
from lightning_autonet.enas.decisions import Anchor, Choice, Choices, Decision, Link, Skips, Step

MAX_SAMPLES = 100_000


@dataclass(frozen=True)
class ControllerSettings:
    """The size and training of ENAS's controller, the LSTM that learns which architectures to sample.

    The defaults learn within a few hundred rewards.

    Args:
        hidden_size: LSTM units.
        temperature: Logits are divided by this.
        tanh_constant: If set, logits become this times their tanh, so that no choice is ever ruled out.
        op_tanh_constant: The same for operations alone, if it differs.
        lr: Adam's learning rate.
        bias_lr: Learning rate of a bias on each decision's logits, which learns far sooner than the LSTM. The paper
            has no such bias.
        beta1: Adam's momentum.
        eps: Adam's epsilon.
        samples: Architectures scored for each update, on each device.
        advantage: "standardized" scores an update's samples on one batch and compares them with each other.
            "moving" is the paper's: a batch each, compared with the moving baseline.
        baseline_decay: Decay of the moving baseline, per sample.
        entropy_weight: Weight of the entropy bonus.
        skip_target: The skip probability that the KL penalty pulls towards.
        skip_weight: Weight of that penalty.

    Example:
        >>> settings = ControllerSettings(advantage="moving", bias_lr=0.0)  # nearer to the paper's controller
        >>> search = ENASSearch(controller=settings)
        >>> search.controller.settings.advantage
        'moving'
    """

    hidden_size: int = 64
    temperature: float = 1.0
    tanh_constant: float | None = None
    op_tanh_constant: float | None = None
    lr: float = 1e-3
    bias_lr: float = 0.1
    beta1: float = 0.0
    eps: float = 1e-3
    samples: int = 10
    advantage: Literal["standardized", "moving"] = "standardized"
    baseline_decay: float = 0.99
    entropy_weight: float = 0.03
    skip_target: float = 0.4
    skip_weight: float = 0.8

    def __post_init__(self) -> None:
        if self.advantage not in ("standardized", "moving"):
            raise InputError(f"Unknown advantage {self.advantage!r}. Choose standardized or moving.")
        require_between(1, 4096, hidden_size=self.hidden_size)
        require_between(2 if self.advantage == "standardized" else 1, MAX_SAMPLES, samples=self.samples)
        require_at_least(1e-6, temperature=self.temperature)
        require_at_least(0, lr=self.lr, bias_lr=self.bias_lr)
        require_between(0, 0.9999, baseline_decay=self.baseline_decay, beta1=self.beta1)
        require_between(0.001, 0.999, skip_target=self.skip_target)


@dataclass(frozen=True)
class Samples:
    choices: list[Choices]
    log_prob: Tensor  # this and the next two are [samples]
    entropy: Tensor
    skip_kl: Tensor
    option_probabilities: dict[str, Tensor]  # each option's mean over the samples and the decisions that offer it


class Controller(nn.Module):
    """Samples architectures: one LSTM step for each step of the space, with each answer as the next one's input."""

    reward_average: Tensor

    def __init__(self, steps: Sequence[Step], settings: ControllerSettings = ControllerSettings()) -> None:
        super().__init__()
        _check(steps)
        self.steps, self.settings = list(steps), settings
        size = settings.hidden_size
        self.menus = list(dict.fromkeys(step.options for step in steps if isinstance(step, Choice)))
        self.start = nn.Parameter(torch.empty(size))
        self.lstm = nn.LSTMCell(size, size, bias=False)
        self.heads = nn.ModuleList(nn.Linear(size, len(options), bias=False) for options in self.menus)
        self.embeddings = nn.ModuleList(nn.Embedding(len(options), size) for options in self.menus)
        self.key, self.query = nn.Linear(size, size, bias=False), nn.Linear(size, size, bias=False)
        self.score = nn.Linear(size, 1, bias=False)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -0.1, 0.1)
        self.biases = nn.ParameterList(_initial_bias(step) for step in steps if not isinstance(step, Anchor))
        self.register_buffer("reward_average", torch.zeros(2))  # decayed sums of the rewards and of their weights

    def forward(
        self,
        count: int,
        generator: torch.Generator | None = None,
        *,
        greedy: bool = False,
        given: Sequence[Choices] | None = None,
    ) -> Samples:
        """Sample ``count`` architectures at once, or take the likeliest answers, or score the ``given`` ones."""
        with torch.autocast(self.start.device.type, enabled=False):
            return self._unroll(count, generator, greedy, given)

    def _unroll(self, count: int, generator: torch.Generator | None, greedy: bool, given: Any) -> Samples:
        start, device = self.start.expand(count, -1), self.start.device
        inputs, state, biases = start, None, iter(self.biases)
        pointed_at = {name for step in self.steps if isinstance(step, Link | Skips) for name in step.among}
        anchors, keys, answers, skip_kls = {}, {}, [], []
        option_probabilities = defaultdict(list)
        log_prob = entropy = torch.zeros(count, dtype=torch.float32, device=device)
        for step in self.steps:
            state = self.lstm(inputs, state)
            hidden, inputs = state[0], start
            if step.name in pointed_at:
                anchors[step.name], keys[step.name] = hidden, self.key(hidden)
            if isinstance(step, Anchor):
                continue

            if isinstance(step, Choice):
                logits = self.heads[self.menus.index(step.options)](hidden)
            else:
                earlier = torch.stack([keys[name] for name in step.among], dim=1)
                logits = self.score((earlier + self.query(hidden)[:, None]).tanh()).squeeze(2)
            log_p = self._log_probabilities(step, logits + next(biases))  # [count, questions, answers]
            if given is not None:
                picked = sent_to(device, torch.tensor([_encode(step, choices[step.name]) for choices in given]))
            elif greedy:
                picked = log_p.argmax(2)
            else:  # the argmax after adding Gumbel noise is a draw from the softmax
                noise = torch.empty(log_p.shape, dtype=torch.float32).exponential_(generator=generator).log()
                picked = (log_p - sent_to(device, noise)).argmax(2)
            answers.append((step, picked))
            log_prob = log_prob + log_p.gather(2, picked[..., None]).sum((1, 2))
            entropy = entropy - (log_p.exp() * log_p).sum((1, 2))

            if isinstance(step, Choice):
                inputs = self.embeddings[self.menus.index(step.options)](picked[:, 0])
                for option, probability in zip(step.options, log_p.detach().exp().mean((0, 1)), strict=True):
                    option_probabilities[option].append(probability)
                continue
            if isinstance(step, Link):
                weights = F.one_hot(picked[:, 0], len(step.among))
            else:
                weights = picked / (1 + picked.sum(1, keepdim=True))
                log_target = sent_to(
                    device, torch.tensor([1 - self.settings.skip_target, self.settings.skip_target])
                ).log()
                skip_kls.append((log_p.exp() * (log_p - log_target)).sum((1, 2)))
            inputs = (
                weights[..., None].type_as(start) * torch.stack([anchors[name] for name in step.among], dim=1)
            ).sum(1)

        return Samples(
            _choices_in(answers) if given is None else list(given),
            log_prob,
            entropy,
            torch.stack(skip_kls).mean(0) if skip_kls else start.new_zeros(count),
            {option: torch.stack(probabilities).mean() for option, probabilities in option_probabilities.items()},
        )

    def _log_probabilities(self, step: Decision, logits: Tensor) -> Tensor:
        settings = self.settings
        limit = (isinstance(step, Choice) and settings.op_tanh_constant) or settings.tanh_constant
        logits = logits.float() / settings.temperature
        logits = limit * logits.tanh() if limit else logits
        if isinstance(step, Skips):  # a yes-or-no question for each earlier step
            return torch.stack([-logits, logits], dim=2).log_softmax(2)
        logits = logits + sent_to(logits.device, torch.tensor(step.prior)) if step.prior else logits
        return logits[:, None].log_softmax(2)

    @property
    def baseline(self) -> Tensor:
        """The moving average of rewards, corrected for its start at zero."""
        return self.reward_average[0] / self.reward_average[1].clamp(min=1e-12)

    def loss(self, samples: Samples, rewards: Tensor, gather: Callable[[Tensor], Any] = torch.as_tensor) -> Tensor:
        """Return the REINFORCE loss, and update the baseline with all ranks' rewards, which ``gather`` collects."""
        settings = self.settings
        rewards = rewards.float().nan_to_num(0, 0, 0)  # a child that blew up earns nothing
        everyones = gather(rewards)
        decay = settings.baseline_decay ** everyones.numel()
        latest = torch.stack([everyones.mean(), everyones.new_ones(())])
        self.reward_average.lerp_(latest.type_as(self.reward_average), 1 - decay)
        if settings.advantage == "moving":
            advantages = rewards - self.baseline
        else:
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        regularizer = settings.skip_weight * samples.skip_kl - settings.entropy_weight * samples.entropy
        return (regularizer - advantages * samples.log_prob).mean()

    def descend(self, loss: Tensor, optimizer: torch.optim.Optimizer, mean_over_ranks: Callable[[Tensor], Any]) -> None:
        """Step the optimizer. It avoids ``backward``, in which DDP would wait for the shared weights' gradients."""
        if not (weights := [weight for weight in self.parameters() if weight.requires_grad]):
            return
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        means = mean_over_ranks(nn.utils.parameters_to_vector(gradient.contiguous() for gradient in gradients))
        for weight, mean in zip(weights, means.split([weight.numel() for weight in weights]), strict=True):
            weight.grad = mean.view_as(weight)
        optimizer.step()
        optimizer.zero_grad()

    def optimizer(self) -> torch.optim.Optimizer:
        settings = self.settings
        weights = [parameter for name, parameter in self.named_parameters() if not name.startswith("biases.")]
        groups: list[dict[str, Any]] = [{"params": weights}, {"params": list(self.biases), "lr": settings.bias_lr}]
        return torch.optim.Adam(groups, settings.lr, betas=(settings.beta1, 0.999), eps=settings.eps, foreach=True)


def _initial_bias(step: Decision) -> nn.Parameter:
    values = (step.bias or [0] * len(step.options)) if isinstance(step, Choice) else [0] * len(step.among)
    return nn.Parameter(torch.tensor(values, dtype=torch.float32))


def _choices_in(answers: list[tuple[Decision, Tensor]]) -> list[Choices]:
    """Decode the sampled indices. They are copied to the CPU together, so that the host waits for the device once."""
    together = torch.cat([picked for _, picked in answers], dim=1).cpu()
    columns = together.split([picked.shape[1] for _, picked in answers], dim=1)
    values = {s.name: [_decode(s, row) for row in rows.tolist()] for (s, _), rows in zip(answers, columns, strict=True)}
    return [{name: column[sample] for name, column in values.items()} for sample in range(len(together))]


def _decode(step: Decision, picked: list[int]) -> Any:
    if isinstance(step, Skips):
        return tuple(place for place, bit in enumerate(picked) if bit)
    return step.options[picked[0]] if isinstance(step, Choice) else picked[0]


def _encode(step: Decision, value: Any) -> list[int]:
    if isinstance(step, Skips):
        return [int(place in value) for place in range(len(step.among))]
    return [step.options.index(value) if isinstance(step, Choice) else value]


def _check(steps: Sequence[Step]) -> None:
    seen: set[str] = set()
    for step in steps:
        if step.name in seen:
            raise InputError(f"The space has two steps named {step.name!r}. Rename one.")
        if isinstance(step, Link | Skips) and not (step.among and seen.issuperset(step.among)):
            raise InputError(f"The step {step.name!r} must choose among earlier steps, but names {step.among}.")
        seen.add(step.name)
