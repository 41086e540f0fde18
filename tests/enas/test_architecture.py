import json
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_autonet import Architecture, DataSpec, InputError, MacroSpace, MicroSpace, RecurrentSpace
from lightning_autonet.core.cost import count_parameters
from lightning_autonet.core.tasks import Classification, LanguageModelling
from tests.helpers import random_architecture

SPACES = [MacroSpace(6, 4), MicroSpace(2, 4, auxiliary=True, drop_path=0.2), RecurrentSpace(6, 8)]


@pytest.mark.parametrize(
    ("name", "settings", "parameters"),
    [
        ("enas-micro", {}, 3_894_372),
        ("enas-micro", {"auxiliary": True}, 4_389_220),
        ("enas-macro", {}, 30_947_424),
        ("enas-macro", {"full_convolutions": True}, 42_559_392),
        ("enas-ptb", {}, 22_027_104),
    ],
)
def test_published_networks_have_their_parameter_counts(name, settings, parameters):
    with torch.device("meta"):
        assert count_parameters(Architecture.load(name).build(**settings)) == parameters


@pytest.mark.parametrize("space", SPACES, ids=type)
def test_fifty_random_architectures_save_load_build_and_train(space):
    task, used = LanguageModelling() if space.text else Classification(auxiliary_weight=0.4), set()
    batch = (torch.randint(3, (4, 5)),) * 2 if space.text else (torch.rand(4, 3, 8, 8), torch.tensor([0, 1, 2, 0]))
    for seed in range(50):
        architecture = random_architecture(space, seed)
        architecture.save("architecture.json")
        loaded = Architecture.load("architecture.json")
        assert loaded == architecture == pickle.loads(pickle.dumps(architecture))
        used |= set(loaded.choices.values())

        network = loaded.build()
        torch.manual_seed(0)  # the same dropout before and after
        before = task.loss(network, batch)
        before.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        torch.optim.SGD(network.parameters(), 0.1 if space.text else 1e-3).step()
        torch.manual_seed(0)
        assert task.loss(network, batch) < before
    assert used >= {option for decision in space.decisions() for option in getattr(decision, "options", ())}


@pytest.mark.parametrize("space", SPACES[:2], ids=type)
@given(height=st.integers(1, 70), width=st.integers(1, 70), channels=st.integers(1, 5), classes=st.integers(2, 9))
def test_any_image_size_channel_count_and_class_count(space, height, width, channels, classes):
    spec, architecture = DataSpec(classes, channels, (height, width)), random_architecture(space, height)
    images = torch.rand(2, channels, height, width)
    output = architecture.build(classes, in_channels=channels, image_size=(height, width))(images)
    assert all(logits.shape == (2, classes) for logits in (output if isinstance(output, tuple) else [output]))
    assert space.shared_network(spec)(images, architecture.choices).shape == (2, classes)


@pytest.mark.parametrize("space", [MacroSpace(), MicroSpace()], ids=type)
def test_training_at_224_pixels_keeps_little_more_than_at_32(space):
    def bytes_kept(side):
        kept = []
        network = random_architecture(space).build(image_size=side)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes) or x, lambda x: x):
            network(torch.rand(4, 3, side, side))
        return sum(kept)

    assert bytes_kept(224) < 2 * bytes_kept(32)  # for 49 times the pixels


def test_an_architecture_cannot_be_changed():
    architecture = Architecture.load("enas-ptb")
    architecture.choices["node0.op"] = "relu"
    architecture.to_dict()["build_with"].clear()
    assert architecture == Architecture.load("enas-ptb")
    with pytest.raises(AttributeError):
        architecture.space = MacroSpace()


@pytest.mark.parametrize(
    ("entry", "change", "message"),
    [
        (None, {"format": 2}, "Upgrade"),
        (None, {"space": "os.system"}, "none of macro"),
        (None, {"choices": []}, "no valid 'choices'"),
        ("choices", {"layer1.op": "conv7"}, "'layer1.op' is 'conv7', but must be one of conv3"),
        ("choices", {"layer2.skips": [2]}, "from 0 to 1"),
        ("choices", {"layer9.op": "conv3"}, "no decision 'layer9.op'"),
        ("found_at", {"layers": 7}, "'layer6.op' is missing"),
        ("found_at", {"layers": 10**9}, "layers must be between"),
        ("found_at", {"channels": "8"}, "must be of type int"),
        ("build_with", {"layers": 24}, "Keep the macro space's layers"),
        ("build_with", {"width": 24}, "no setting 'width'"),
        ("data", {"image_size": "big"}, "'data' entry"),
    ],
)
def test_an_edited_file_is_refused_by_name(entry, change, message):
    saved = random_architecture(SPACES[0]).to_dict()
    (saved[entry] if entry else saved).update(change)
    Path("edited.json").write_text(json.dumps(saved))
    with pytest.raises(InputError, match=f"edited.json.*{message}"):
        Architecture.load("edited.json")


def test_a_file_saved_by_another_editor_reads_the_same():
    architecture = random_architecture(SPACES[1])
    Path("a.json").write_text(json.dumps(architecture.to_dict(), indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert Architecture.load("a.json") == architecture
