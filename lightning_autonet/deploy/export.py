"""Writing a model that runs without this package."""

from pathlib import Path

import torch

from lightning_autonet.core.errors import InputError, needing_extra
from lightning_autonet.core.files import replacing, write_json
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.deploy.inference import Classifier, Support

MAX_BATCH = 65_535  # some kernels change above it, which torch.export will not leave open


def export(model: AutonetModule, path: str | Path, support: Support | None = None) -> Path:
    """Write a network from pixels in [0, 1] to class probabilities, with its normalisation and any batch size.

    Args:
        model: A trained RandWire, ENASRetrain or MatchingNetwork.
        path: The file to write: ".pt2" for a torch.export program, or ".onnx".
        support: The examples that a Matching Network is bound to, as for ``classify``.

    Returns:
        The JSON file beside it, with the class names and the input's shape.
    """
    path = Path(path).expanduser()
    if path.suffix not in (".pt2", ".onnx"):
        raise InputError(f"Cannot tell the format of {path}. End its name with .pt2 or .onnx.")
    if path.suffix == ".onnx":
        with needing_extra("onnx"):
            import onnxscript  # noqa: F401
    # torch.export.save takes channels-last weights for views into some larger tensor.
    classifier = Classifier(model, support).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    framing = classifier.framing
    example = torch.rand(2, framing.channels, *framing.size, generator=torch.Generator())
    shapes = ({0: torch.export.Dim("batch", max=MAX_BATCH)},)
    program = torch.export.export(classifier, (example,), dynamic_shapes=shapes, strict=False)
    with replacing(path) as partial:
        if path.suffix == ".pt2":
            torch.export.save(program, partial)
        else:
            names = {"input_names": ["images"], "output_names": ["probabilities"]}
            torch.onnx.export(program, f=partial, dynamo=True, external_data=False, verbose=False, **names)  # type: ignore[arg-type]

    description = path.with_name(f"{path.name}.json")
    write_json(
        description,
        {
            "classes": classifier.names,
            "input_shape": ["batch", framing.channels, *framing.size],
            "input": "float32 in [0, 1], RGB or grey; the image scaled to cover the shape, then cropped at its centre",
            "centre_crop_share": framing.share,
        },
    )
    return description
