"""What a program without this package must know to give an exported model the pixels that ``classify`` would."""

from typing import Any

from lightning_autonet.data.transforms.preprocessor import SIXTEEN_BITS, TWELVE_BITS, Preprocessor
from lightning_autonet.deploy.inference import InferenceModel

FORMAT = 2
FRAMINGS = {
    "squeeze": "Resize the whole picture to the input's width and height, whatever its own shape.",
    "pad": (
        "With s = min(input height / height, input width / width), resize the picture to round(s × height) by "
        "round(s × width), and put it in the middle of a black image of the input's size. Halves round to even."
    ),
    "crop": (
        "With s = centre_crop_share × min(height / input height, width / input width), take the box of round(s × "
        "input height) by round(s × input width), with top and left at half of what remains, rounded down. Resize it "
        "to the input's size, as Image.resize(box=...) does."
    ),
}
FILTER = (
    "Resize with an antialiased {} filter, as {} does. OpenCV's default, INTER_LINEAR, does not "
    "antialias and costs accuracy; its INTER_AREA comes nearer."
)


def describe(network: InferenceModel) -> dict[str, Any]:
    preprocessor = network.reader.preprocessor
    settings, (height, width) = preprocessor.settings, preprocessor.size
    is_ordinary = settings.value_range is None and preprocessor.channels in (1, 3)
    return {
        "format": FORMAT,
        "classes": network.names,
        "input_shape": ["batch", preprocessor.channels, height, width],
        "input": "float32 pixels as the steps make them; the model does any normalisation itself",
        "output": "a probability for each of the classes, in their order",
        "similarity_threshold": network.familiarity and network.familiarity.threshold,
        "mode": {1: "L", 3: "RGB"}[preprocessor.channels] if is_ordinary else None,
        "size": [width, height],
        "framing": settings.framing,
        "centre_crop_share": settings.crop_share,
        "filter": settings.interpolation,
        "antialias": True,
        "jpeg_draft_size": [preprocessor.least_side] * 2,
        "exif_transpose": True,
        "value_range": settings.value_range or (0, 255),
        "steps": _picture_steps(preprocessor) if is_ordinary else _band_steps(preprocessor),
    }


def _picture_steps(preprocessor: Preprocessor) -> list[str]:
    interpolation = preprocessor.settings.interpolation
    grey = "Convert it to grey as 0.299 R + 0.587 G + 0.114 B." if preprocessor.channels == 1 else None
    return [
        "Decode a JPEG at 1/8, 1/4 or 1/2 of its size, the smallest that keeps both sides at jpeg_draft_size or more, "
        "as Pillow's Image.draft does. Decoding in full gives nearly the same pixels.",
        "Turn the picture upright by its EXIF orientation.",
        "Bring it to eight bits of grey or RGB: lay anything transparent on white, and divide 16-bit values by 257.",
        FRAMINGS[preprocessor.settings.framing],
        FILTER.format(interpolation, f"Pillow's Image.Resampling.{interpolation.upper()}"),
        grey or "Order the channels as red, green and blue. A grey picture has its value in all three.",
        "Divide by 255, and put the channels before the rows and columns.",
    ]


def _band_steps(preprocessor: Preprocessor) -> list[str]:
    value_range = preprocessor.settings.value_range
    scale = "Scale them as (value − low) / (high − low), with low and high from value_range. Do not clip them."
    if value_range and TWELVE_BITS < value_range[1] <= SIXTEEN_BITS:
        scale += " Multiply the values of an 8-bit picture by 257 first."
    return [
        "Read the file's values at their full depth. Its bands, or its pages, are the channels, in their order.",
        "Turn a PNG or JPEG upright by its EXIF orientation.",
        *([scale] if value_range else []),
        FRAMINGS[preprocessor.settings.framing].replace(", as Image.resize(box=...) does", ""),
        FILTER.format(preprocessor.settings.interpolation, "torchvision's resize of a tensor"),
        f"{'Put' if value_range else 'Divide by 255, and put'} the channels before the rows and columns.",
    ]
