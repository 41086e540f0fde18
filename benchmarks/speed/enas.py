"""ENAS searches: weight steps, then as many rewards and one controller update, about the paper's proportion."""

import os
import random
import tempfile
from collections.abc import Callable, Iterator
from itertools import cycle
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning_autonet as autonet
from benchmarks import plain
from benchmarks.speed.work import DEVICE, SETTINGS, Work, fit, noise, passes, trainer
from lightning_autonet.core.cost import macs_of
from lightning_autonet.enas.controller import Controller

STEPS, CLASSES, WINDOW = 4, 8, 35
CONTROLLER = autonet.ControllerSettings(samples=STEPS, advantage="moving", bias_lr=0)
PASSES = 4  # forward passes' worth for each step: three for the weights and one for a reward


@torch.no_grad()
def _mean_macs(run_a_child: Callable[[], object]) -> int:
    # Whole rounds of `_children`, so that our side then starts at the same child as the oracle.
    return round(fmean(macs_of(run_a_child) for _ in range(6 * STEPS)))


def _children(space: autonet.SearchSpace) -> Iterator[Any]:
    """Children differ in cost, so every turn of ours and of an oracle runs these, not those that were drawn."""
    rng = random.Random(0)
    return cycle([space.random_choices(rng) for _ in range(2 * STEPS)])


def _search(space: autonet.SearchSpace, spec: autonet.DataSpec) -> tuple[autonet.ENASSearch, int]:
    """Also a child's mean multiply-adds, for one image or token."""
    sizes: dict[str, Any] = {} if spec.text else {"image_size": spec.image_size}
    search = autonet.ENASSearch(
        space,
        spec.num_classes,
        controller=CONTROLLER,
        controller_updates=1,
        uniform_warmup=0,
        cost_tolerance=None,  # the paper's algorithm, which is the baselines' too
        reward="accuracy",
        optimizer="nesterov",
        **sizes,
    )
    if not isinstance(space, autonet.MicroSpace):  # NNI cannot run our children, so there both sides draw their own
        children, child = _children(space), search.child
        search.child = lambda choices: child(next(children))  # type: ignore[method-assign]
    rng = random.Random(0)
    return search, _mean_macs(lambda: search.child(space.random_choices(rng))(spec.example()))


def _image_sizes(large: bool) -> tuple[int, int]:
    """The batch and the image side."""
    return (64, 32) if large else (48, 16)


def _loaders(large: bool) -> list[DataLoader]:
    batch, side = _image_sizes(large)
    return [DataLoader(noise(STEPS * batch, CLASSES, 3, side), batch, shuffle=shuffle) for shuffle in (True, False)]


def _image_search(space: autonet.SearchSpace, large: bool) -> tuple[autonet.ENASSearch, int]:
    side = _image_sizes(large)[1]
    return _search(space, autonet.DataSpec(CLASSES, 3, (side, side)))


def _ours_on_images(space: Any, large: bool) -> Work:
    (search, macs), (batch, side) = _image_search(space, large), _image_sizes(large)
    train, validation = (loader.dataset for loader in _loaders(large))
    data = autonet.ImageDataModule(train, val_dataset=validation, test_fraction=0, batch_size=batch)
    data.setup()
    what = (
        f"{STEPS} weight steps and rewards of {batch} images at {side}², {space.layers} layers, width {space.channels}"
    )
    return Work(lambda: fit(search, data), PASSES * STEPS * batch * macs, what)


def _micro_space(large: bool) -> autonet.MicroSpace:
    return autonet.MicroSpace(6, 20) if large else autonet.MicroSpace(3, 12)


def micro(large: bool) -> Work:
    return _ours_on_images(_micro_space(large), large)


def nni_micro(large: bool) -> Work:
    """Its cells are not the authors', so it gets the width whose multiply-adds are nearest to ours."""
    os.environ["NNI_CONFIG_DIR"] = tempfile.mkdtemp()
    import nni.nas.evaluator.pytorch as evaluators
    from nni.nas.hub.pytorch import ENAS as Space
    from nni.nas.strategy import ENAS as Strategy
    from pytorch_lightning import Trainer

    def prepared(width: int) -> tuple[Any, int]:
        once = {"batch_size": 1024, "repeat": 1, "update_times": 1}  # by default it would update 25 times
        strategy = Strategy(batches_per_update=STEPS, reward_metric_name="val_acc", update_kwargs=once)
        supernet = strategy.mutate_model(Space(width, space.layers + 2, "cifar"))
        module = strategy.configure_oneshot_module(evaluators.ClassificationModule(num_classes=10, export_onnx=False))
        module.set_model(supernet)
        return module, _mean_macs(lambda: (module.resample(), supernet(torch.zeros(2, 3, side, side)))) // 2

    space, (batch, side) = _micro_space(large), _image_sizes(large)
    our_macs = _image_search(space, large)[1]
    module, macs = min(
        map(prepared, range(space.channels // 2, space.channels + 1)), key=lambda p: abs(p[1] - our_macs)
    )
    loaders = _loaders(large)

    def run() -> None:
        trainer()  # for its silence
        # NNI's own ConcatLoader yields these, in a form that Lightning now unpacks once too often.
        turns = passes(list(zip(("train", "val"), loaders, strict=True)))
        Trainer(**SETTINGS, max_epochs=1).fit(module, ([batch, mode] for mode, loader in turns for batch in loader))

    return Work(run, PASSES * STEPS * batch * macs)


def _plain_search(
    space: autonet.SearchSpace, network: nn.Module, child: Callable[[Tensor, Any], Tensor], loaders: list[Any]
) -> Callable[[], None]:
    controller = Controller(space.steps(), CONTROLLER).to(DEVICE)
    weights = torch.optim.SGD(network.parameters(), 5e-3, momentum=0.9, nesterov=True, weight_decay=0.01)
    policy, children = controller.optimizer(), _children(space)

    def logits_of(inputs: Tensor) -> Tensor:
        return child(inputs.to(DEVICE), next(children)).flatten(0, -2)

    def turn(training: DataLoader, validation: DataLoader) -> None:
        for inputs, targets in training:
            with torch.no_grad():
                controller(1)
            F.cross_entropy(logits_of(inputs), targets.to(DEVICE).flatten()).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 5.0)
            weights.step()
            weights.zero_grad()
        samples, rewards = controller(STEPS), []
        with torch.no_grad():
            for inputs, targets in validation:
                logits, targets = logits_of(inputs), targets.to(DEVICE).flatten()
                right = (logits.argmax(1) == targets).float().mean()
                rewards.append(80 / F.cross_entropy(logits, targets).exp() if space.text else right)
        controller.loss(samples, torch.stack(rewards)).backward()
        policy.step()
        policy.zero_grad()

    def run() -> None:
        for pair in passes([loaders]):
            turn(*pair)

    return run


def _macro_space(large: bool) -> autonet.MacroSpace:
    return autonet.MacroSpace(12, 36) if large else autonet.MacroSpace(6, 24)


def macro(large: bool) -> Work:
    return _ours_on_images(_macro_space(large), large)


def plain_macro(large: bool, layout: torch.memory_format = torch.contiguous_format) -> Work:
    space = _macro_space(large)
    network = _image_search(space, large)[0].network.to(DEVICE, memory_format=layout)  # type: ignore[call-overload]

    def child(images: Tensor, choices: Any) -> Tensor:
        return plain.macro(network, images.to(memory_format=layout), choices)  # type: ignore[call-overload]

    return Work(_plain_search(space, network, child, _loaders(large)))


def plain_macro_channels_last(large: bool) -> Work:
    return plain_macro(large, torch.channels_last)


def _text_job(large: bool) -> tuple[autonet.ENASSearch, int, int, int]:
    """Also a child's multiply-adds per token, the vocabulary and the batch."""
    (nodes, hidden), vocabulary, batch = ((12, 720), 10_000, 64) if large else ((7, 128), 2000, 32)
    space = autonet.RecurrentSpace(nodes, hidden, 0.0, 0.0, 0.0, 0.0)
    return *_search(space, autonet.DataSpec(vocabulary, text=True)), vocabulary, batch


def _text_loaders(vocabulary: int, batch: int) -> list[DataLoader]:
    windows = torch.randint(vocabulary, (2, STEPS, 2, batch, WINDOW))
    return [DataLoader([tuple(window) for window in split], None) for split in windows]  # type: ignore[arg-type]


def recurrent(large: bool) -> Work:
    search, macs, vocabulary, batch = _text_job(large)
    (training, validation), sizes = _text_loaders(vocabulary, batch), search.space.settings()
    what = f"{STEPS} weight steps and rewards of {batch} × {WINDOW} tokens, H={sizes['hidden_size']}"
    return Work(lambda: fit(search, training, validation), PASSES * STEPS * batch * WINDOW * macs, what)


def plain_recurrent(large: bool) -> Work:
    search, _, vocabulary, batch = _text_job(large)
    network = plain.Recurrent(search.network).to(DEVICE)
    return Work(_plain_search(search.space, network, network, _text_loaders(vocabulary, batch)))
