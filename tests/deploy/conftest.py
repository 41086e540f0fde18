import pytest

import lightning_autonet as autonet
from tests.helpers import random_architecture, trainer, write_classes

NAMES = ("cat", "dog", "chien à poil", "=1+1", "猫", "<b>")
MODELS = {
    "randwire": lambda: autonet.RandWire(channels=8, nodes=5, lr=0.01),
    "micro": lambda: autonet.ENASRetrain(random_architecture(autonet.MicroSpace(1, 6, 2, auxiliary=True)), lr=0.02),
    "macro": lambda: autonet.ENASRetrain(random_architecture(autonet.MacroSpace(3, 6)), lr=0.02),
    "matching": lambda: autonet.MatchingNetwork(full_context=True, separate_encoders=True, nearest=5, lr=1e-3),
    "matching-turns": lambda: autonet.MatchingNetwork(four_turns=True),
}


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("photos"), NAMES, size=(12, 10))


@pytest.fixture(scope="session")
def checkpoint(photos, tmp_path_factory):
    """A function from a model's name to its checkpoint, trained on ``photos``."""
    folder = tmp_path_factory.mktemp("checkpoints")

    def of(name):
        if not (folder / name).exists():
            matches = name.startswith("matching")
            fitted = trainer(max_epochs=1 if matches else 30, limit_val_batches=0)
            episodes = autonet.EpisodicDataModule(root=photos, train_episodes=30, val_fraction=0, test_fraction=0)
            fitted.fit(MODELS[name](), episodes if matches else autonet.ImageDataModule(root=photos, batch_size=12))
            fitted.save_checkpoint(folder / name)
        return folder / name

    return of
