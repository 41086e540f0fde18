"""Fine-tuning on a support set."""

import copy

import torch
from torch import Tensor

from lightning_autonet.core.seeding import seeded
from lightning_autonet.data.transforms.augmentation import Augmentation
from lightning_autonet.matching.network import Matcher, matching_loss

JITTER = Augmentation(shift=0.08, rotate=8, zoom=0.1)


def finetuned(network: Matcher, support: Tensor, labels: Tensor, steps: int, lr: float) -> Matcher:
    """A copy of ``network`` that has learned to label jittered copies of the support images [S, C, H, W]."""
    with torch.inference_mode(False), torch.autocast(support.device.type, enabled=False), seeded("finetune"):
        tuned = copy.deepcopy(network).eval().requires_grad_()  # so few images would spoil batch statistics
        tuned.training = True  # so that attention is not cut down to the `nearest` examples
        if tuned.support_context is not None:
            tuned.support_context.train()  # cuDNN's LSTM has no backward pass otherwise
        support, labels = support.clone(), labels.clone()[None]
        optimizer = torch.optim.Adam(tuned.parameters(), lr)
        for _ in range(steps):
            queries = JITTER(support, support.mean((0, 2, 3)))
            with torch.enable_grad():
                matching_loss(
                    tuned.attend(*tuned.embed_episodes(support[None], queries[None])), labels, labels
                ).backward()
            optimizer.step()
            optimizer.zero_grad()
    return tuned.eval()
