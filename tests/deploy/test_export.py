import json
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch

import lightning_autonet as autonet
from lightning_autonet.deploy.inference import InferenceModel
from tests.deploy.conftest import MODELS, NAMES
from tests.helpers import cli

WITHOUT_THE_PACKAGE = """
import sys, torch
sys.modules["lightning_autonet"] = sys.modules["lightning"] = None
model = torch.export.load("model.pt2").module()
torch.save([model(batch) for batch in torch.load("batches.pt")], "outputs.pt")
"""


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
@pytest.mark.parametrize("name", MODELS)
def test_an_exported_model_equals_the_original_at_any_batch_size(name, suffix, checkpoint, photos):
    support = photos if name.startswith("matching") else None
    cli(f"export --ckpt_path {checkpoint(name)} --output model.{suffix}", *(["--support", support] if support else []))
    description = json.loads(Path(f"model.{suffix}.json").read_text("utf-8"))
    assert description["classes"] == sorted(NAMES)
    batches = [torch.rand(size, *description["input_shape"][1:]) for size in (1, 5)]
    if suffix == "onnx":
        session = onnxruntime.InferenceSession("model.onnx")
        outputs = [torch.from_numpy(session.run(None, {"images": batch.numpy()})[0]) for batch in batches]
    elif name not in ("randwire", "matching"):  # starting Python takes longer than the rest of the test
        outputs = list(map(torch.export.load("model.pt2").module(), batches))
    else:
        torch.save(batches, "batches.pt")
        subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE], check=True)
        outputs = torch.load("outputs.pt")
    model = autonet.load(checkpoint(name)).eval()
    expected = [InferenceModel(model, support)(batch) if support else model(batch).softmax(1) for batch in batches]
    torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=1e-4)


def test_an_unknown_ending_is_refused(checkpoint):
    with pytest.raises(SystemExit, match=r"\.pt2 or \.onnx"):
        cli(f"export --ckpt_path {checkpoint('randwire')} --output model.pt")
