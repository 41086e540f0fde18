"""Writing a model that runs without this package."""

import io
from pathlib import Path

import torch
from torch.export import ExportedProgram

from lightning_autonet.core.errors import InputError, needing_extra
from lightning_autonet.core.files import output_path, replacing, write_json
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.deploy.description import describe
from lightning_autonet.deploy.inference import InferenceModel
from lightning_autonet.deploy.reading import Support
from lightning_autonet.matching.module import Attention

MAX_BATCH = 65_535  # some kernels change above it, which torch.export will not leave open


def export(
    model: AutonetModule | None,
    path: str | Path,
    support: Support | None = None,
    *,
    attention: Attention = "auto",
    reject_unknown: bool = False,
) -> Path:
    """Write a model as a file that runs without this package.

    The exported network maps a batch of any size, with pixels in [0, 1], to class probabilities. It does its own
    normalisation.

    Args:
        model: A trained RandWire, ENASRetrain or MatchingNetwork, or None for the default backbone.
        path: The file to write: ".pt2" for a torch.export program, or ".onnx".
        support: The examples that a Matching Network is bound to, as for ``classify``.
        attention: "fitted" or "paper", in place of the model's own rule.
        reject_unknown: Add a last class, with an empty name, for images that are unlike the examples.

    Returns:
        The path of a JSON file beside it, with the class names, the input's shape, and how to prepare a picture.

    Example:
        >>> export(load("model.ckpt"), "model.pt2").name
        'model.pt2.json'
        >>> network = torch.export.load("model.pt2").module()
        >>> network(torch.rand(5, 3, 8, 8)).shape
        torch.Size([5, 2])
    """
    path, description = export_paths(path)
    if is_onnx := path.suffix.lower() == ".onnx":
        with needing_extra("onnx"):
            import onnxscript  # noqa: F401
    network = InferenceModel(model, support, attention=attention, reject_unknown=reject_unknown)
    export_paths(path, *(file for file, _ in network.examples))
    # torch.export.save takes channels-last weights for views into some larger tensor.
    network.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    preprocessor = network.reader.preprocessor
    example = torch.rand(2, preprocessor.channels, *preprocessor.size, generator=torch.Generator())
    shapes = ({0: torch.export.Dim("batch", max=MAX_BATCH)},)
    program = torch.export.export(network, (example,), dynamic_shapes=shapes, strict=False)
    with replacing(path) as partial:  # so that a model never stands beside another's description
        partial.write_bytes(_as_onnx(program, reject_unknown) if is_onnx else _as_archive(program))
        write_json(description, describe(network))
    return description


def export_paths(path: str | Path, *inputs: str | Path | None) -> tuple[Path, Path]:
    """Return the paths of the model and of its description, after checking that neither would replace an input."""
    path = output_path(path, inputs)
    if path.suffix.lower() not in (".pt2", ".onnx"):
        raise InputError(f"Cannot tell the format of {path}. End its name with .pt2 or .onnx.")
    return path, output_path(path.with_name(f"{path.name}.json"), inputs)


def _as_archive(program: ExportedProgram) -> bytes:
    """Serialise the program in memory, since torch's own writer aborts the process when the disk is full."""
    archive = io.BytesIO()
    torch.export.save(program, archive)
    return archive.getvalue()


def _as_onnx(program: ExportedProgram, has_similarity: bool) -> bytes:
    outputs = ["probabilities"] + ["similarity"] * has_similarity
    converted = torch.onnx.export(program, input_names=["images"], output_names=outputs, dynamo=True, verbose=False)
    assert converted is not None
    return converted.model_proto.SerializeToString()
