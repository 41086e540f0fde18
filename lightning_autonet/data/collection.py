"""Turning a listing of images into pixels: a look at a few headers, one pass over every image, and then tensors."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.preprocessing import Preprocessing, are_plain_pixels, as_pair, within
from lightning_autonet.core.seeding import seeded
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.core.split_record import FINGERPRINT
from lightning_autonet.data.labelled_images import Pixels
from lightning_autonet.data.pictures import DECODERS, Pictures, in_parts, stack
from lightning_autonet.data.scans import Scan, Scans
from lightning_autonet.data.sources import datasets
from lightning_autonet.data.sources.decoding import (
    Header,
    Picture,
    header_of,
    jpeg_reduction,
    read_bytes,
    read_header,
    read_picture,
)
from lightning_autonet.data.sources.listing import Listing
from lightning_autonet.data.sources.source import ImageSource
from lightning_autonet.data.splits import copies
from lightning_autonet.data.transforms.defaults import choose_preprocessing
from lightning_autonet.data.transforms.preprocessor import LEAST_DECODED_SIDE, SIXTEEN_BITS, Preprocessor, Transform

SAMPLE = 32
THREADED_PIXELS = 150 * 150  # smaller images spend their time in Python, where threads only hinder each other
LARGE_PHOTO_PIXELS = 1_000_000
PIXELS_AT_ONCE = 150_000_000  # in all decoders together, which bounds their memory
TRAITS = np.dtype([("is_grey", "?"), ("is_raw", "?"), ("channels", "i4"), ("low", "f8"), ("high", "f8")])
FRAMED = {"crop": "cropped", "pad": "padded", "squeeze": "squeezed"}


class ImageCollection:
    """Chooses how a listing's images are preprocessed and whether they fit in memory, and decodes them.

    If ``model`` is given, the images get that trained model's preprocessing. In fine-tuning they keep only its
    normalisation, and their size and framing are chosen afresh.
    """

    def __init__(
        self, source: ImageSource, listing: Listing, model: DataSpec | None, fine_tuning: bool, side: int | None = None
    ) -> None:
        self.source, self.listing = source, listing
        training = [row for row, split in enumerate(listing.splits) if split == "train"] or range(len(listing))
        self._sample = training[:: math.ceil(len(training) / SAMPLE)]
        wanted = model.preprocessing if model else None
        items = [listing.read(listing.keys[row]) for row in self._sample] if listing.read else []
        force_8_bit = bool(wanted and wanted.force_8_bit and not fine_tuning)
        headers = list(map(header_of, items)) or [read_header(listing.keys[row], force_8_bit) for row in self._sample]

        tensors = [item for item in items if isinstance(item, Tensor) and item.is_floating_point()]
        # The user's own transform or normalisation cannot be repeated on new files.
        self.is_users_own = source.eval_transform is not None or not all(map(are_plain_pixels, tensors))
        if model and wanted is None and not (self.is_users_own or tensors or fine_tuning):
            raise unknown_preprocessing()
        settings = choose_preprocessing(source, headers, None if fine_tuning else wanted)
        self.own_size = as_pair(settings.image_size or 0)
        settings = replace(settings, image_size=within(self.own_size, side))
        if fine_tuning and wanted:
            settings = replace(settings, mean=wanted.mean, std=wanted.std)
        if self.is_users_own:
            settings = replace(settings, mean=(), std=())
        self._learns_range = (wanted is None or fine_tuning) and all(header.is_raw for header in headers)
        if self._learns_range:
            settings = replace(settings, value_range=(0, SIXTEEN_BITS))  # until the training split is known
        channels = source.channels or max(header.channels for header in headers)
        self.preprocessor = Preprocessor(settings, channels, source.eval_transform)
        if source.eval_transform is not None:  # its output decides the sizes
            shown = [header_of(self._transformed(row, source.eval_transform)) for row in self._sample[:4]]
            settings = replace(choose_preprocessing(source, shown, None), value_range=settings.value_range)
            self.preprocessor = Preprocessor(settings, source.channels or shown[0].channels, source.eval_transform)
        self._may_be_grey = not (source.channels or source.eval_transform or source.train_transform)
        if model and model.in_channels == 3 and channels == 1 and not source.channels:
            self.preprocessor = replace(self.preprocessor, channels=3)
        self._may_be_grey &= not (model and model.in_channels == 3)

        self._is_random = not isinstance(source.dataset, str) and datasets.is_random(source.dataset)
        is_float = bool(tensors or settings.value_range or settings.mean)
        self._gigabytes = math.prod(self._pictures().shape) * (4 if is_float else 1) / 2**30
        is_fixed = not (self._is_random or source.resized_crop or source.eval_transform)
        self.in_memory = is_fixed and self._gigabytes <= source.max_memory_gb
        self._has_large_photos = median(math.prod(header.size) for header in headers) >= LARGE_PHOTO_PIXELS
        self._ways = _ways_to_decode(listing, headers, isinstance(source.dataset, str) or not self.in_memory)
        self._pixels: Tensor | None = None
        self._traits = np.zeros(len(listing), TRAITS)

    def _pictures(self, **changes: Any) -> Pictures:
        return Pictures(self.listing.keys, replace(self.preprocessor, **changes), self.listing.read)

    def _transformed(self, row: int, transform: Transform) -> Image.Image | Tensor:
        pictures = self._pictures(transform=transform)
        with seeded("probe"):
            return pictures.preprocessor.transformed(pictures.picture(row), pictures.name_of(row))

    def describe(self) -> str:
        settings, (height, width) = self.preprocessor.settings, self.preprocessor.size
        framed = (
            "from eval_transform" if self.source.eval_transform else f"{FRAMED[settings.framing]} where they differ"
        )
        depth = f", {self.preprocessor.channels} channel(s) of over 8 bits" if settings.value_range else ""
        bands = f", {self.preprocessor.channels} bands" if self.preprocessor.channels > 3 and not depth else ""
        place = "kept in memory" if self.in_memory else "streamed"
        return f"image size: {height} high, {width} wide, {framed}{depth}{bands}; {place}"

    def scan(self, scans: Scans | None = None) -> np.ndarray:
        """Decode every image once, which also finds any that is damaged, and return their fingerprints.

        Files that are among ``scans`` at the wanted size are not decoded at all.
        """
        keeps, files = self.in_memory and not self._learns_range, self.listing.keys
        if scans is None or not keeps or self.listing.read is not None:
            scan = self._scan([self.preprocessor] if keeps else [])
        elif (found := scans.find(files, self.preprocessor)) is not None:
            scan = found
        else:
            scan = self._scan(self._worth_making(scans.sides))
            scans.keep(files, scan, self.source.max_memory_gb * 2**30)
        self._traits = scan.traits
        self._pixels = _as_tensor(scan.pixels[self.preprocessor]) if keeps else None
        return scan.fingerprints.copy()

    def _worth_making(self, sides: Sequence[int]) -> list[Preprocessor]:
        """The preprocessor in use comes first. Large photos take far longer to decode than to resize, so they also
        get one for each side that a later stage may want."""
        settings = (replace(self.preprocessor.settings, image_size=within(self.own_size, side)) for side in sides)
        wanted = list(dict.fromkeys([self.preprocessor, *(replace(self.preprocessor, settings=s) for s in settings)]))
        gigabytes = self._gigabytes * sum(math.prod(own.size) for own in wanted) / math.prod(self.preprocessor.size)
        return wanted if self._has_large_photos and gigabytes <= self.source.max_memory_gb else wanted[:1]

    def _scan(self, preprocessors: list[Preprocessor]) -> Scan:
        count = len(self.listing)
        whole = Scan(np.zeros(count, FINGERPRINT), np.zeros(count, TRAITS), {})
        for rows, part in in_parts(partial(self._scan_part, preprocessors), count, *self._ways):
            whole.fingerprints[rows.start : rows.stop], whole.traits[rows.start : rows.stop] = part[:2]
            for preprocessor, pixels in zip(preprocessors, part[2], strict=True):
                whole.pixels[preprocessor] = _filled(whole.pixels.get(preprocessor), count, rows, pixels)
        return whole

    def _scan_part(self, preprocessors: list[Preprocessor], rows: range) -> tuple[np.ndarray, np.ndarray, list[Any]]:
        """The fingerprints and traits of these rows, and their pixels from each preprocessor."""
        name_of = self._pictures().name_of
        least_side = preprocessors[0].least_side if preprocessors else LEAST_DECODED_SIDE
        digests, encodings, spectra, traits, pixels = [], [], [], [], []
        for row in rows:
            picture, content = self._read(row, least_side)
            digests.append(copies.digest_of(content))
            if not self.listing.published:
                encodings.append(copies.encoding_of(picture))
                spectra.append(copies.spectrum_of(picture))
            traits.append(_traits(picture))
            # A JPEG is decoded at a scale that depends on the size wanted, and the pixels must be those of `classify`.
            decoded = {jpeg_reduction(picture, least_side): picture}
            for own in preprocessors:
                if (reduction := jpeg_reduction(picture, own.least_side)) not in decoded:
                    decoded[reduction] = self._read(row, own.least_side)[0]
                pixels.append(own(decoded[reduction], name_of(row)))
        fingerprints = np.zeros(len(rows), FINGERPRINT)
        fingerprints["digest"] = np.array(digests, np.uint64)
        if spectra:
            fingerprints["encoding"], fingerprints["sketch"] = encodings, copies.sketches_of(spectra)
        count = len(preprocessors)
        return fingerprints, np.array(traits, TRAITS), [stack(pixels[place::count]) for place in range(count)]

    def _read(self, row: int, least_side: int | None) -> tuple[Picture, bytes]:
        """Return an image, and the bytes that identify it. A Dataset with a random transform is seeded to repeat."""
        key = self.listing.keys[row]
        if self.listing.read is None:
            content = read_bytes(key)
            return read_picture(key, least_side, self.preprocessor.settings.force_8_bit, content=content), content
        with seeded("fingerprint") if self._is_random else nullcontext():
            picture = self.listing.read(key)
        return picture, np.asarray(picture).tobytes()

    def pixels(self, training_rows: Tensor) -> tuple[Pixels, Pixels]:
        """Return all images twice: as they are evaluated, and as they are trained on.

        For images of more than eight bits, the range of values is learnt from ``training_rows`` alone.
        """
        traits = self._traits
        if self._learns_range:
            known = traits[training_rows.numpy()] if len(training_rows) else traits
            low, high = float(known["low"].min()), float(known["high"].max())
            settings = replace(self.preprocessor.settings, value_range=(low, high if high > low else low + 1))
            self.preprocessor = replace(self.preprocessor, settings=settings)
        if self._may_be_grey and self.preprocessor.channels == 3 and traits["is_grey"].all():
            self._pixels = None if self._pixels is None else self._pixels[:, :1].contiguous()
            self.preprocessor = replace(self.preprocessor, channels=1)
        pictures = self._pictures()
        if self._pixels is None:  # one image of each kind, so that one that does not fit is refused before training
            kinds = np.stack([traits["is_raw"], traits["channels"], traits["high"] > SIXTEEN_BITS // 16], axis=1)
            with seeded("probe"):
                pictures.pixels(np.unique(kinds, axis=0, return_index=True)[1].tolist())
        if self.in_memory and self._pixels is None:
            pixels = None
            for rows, part in in_parts(pictures.pixels, len(self.listing), *self._ways):
                pixels = _filled(pixels, len(self.listing), rows, part)
            self._pixels = None if pixels is None else _as_tensor(pixels)

        evaluated: Pixels = pictures if self._pixels is None else self._pixels
        if self.source.train_transform is None:
            return evaluated, self._pictures(random_crop=True) if self.source.resized_crop else evaluated
        trained_on, sample = self._pictures(transform=self.source.train_transform), torch.tensor(self._sample)
        with seeded("probe"):
            if not self.is_users_own and are_plain_pixels(trained_on[sample]) != are_plain_pixels(pictures[sample]):
                raise InputError(
                    "train_transform normalises the images, but evaluation would not. Leave Normalize out, since the "
                    "model does that itself, or give an eval_transform that does the same."
                )
        return evaluated, trained_on

    @property
    def preprocessing(self) -> Preprocessing | None:
        return None if self.is_users_own else self.preprocessor.settings


def unknown_preprocessing() -> InputError:
    return InputError(
        "The model was trained on your own normalised or transformed images, and does not know how a file becomes "
        "one. State it, as preprocessing=Preprocessing(mean=..., std=...) when you make or load the model or as "
        "--preprocessing to classify and export; or pass your transform as eval_transform, or to classify()."
    )


def _filled(whole: np.ndarray | None, count: int, rows: range, part: np.ndarray) -> np.ndarray:
    """``whole``, or a new array for ``count`` images, with ``part`` in these rows.

    NumPy does the copy, since torch's would leave its threads spinning on the decoders' cores.
    """
    whole = np.empty((count, *part.shape[1:]), part.dtype) if whole is None else whole
    if whole.dtype != part.dtype:
        raise InputError("The dataset mixes images of bytes and of floats. Return one kind.")
    whole[rows.start : rows.stop] = part
    return whole


def _as_tensor(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def _ways_to_decode(listing: Listing, headers: list[Header], may_fork: bool) -> tuple[bool, bool, int]:
    """Return whether to decode in threads, whether in processes, and in how many. A Dataset may be safe in neither."""
    largest = max(math.prod(header.size) for header in headers)
    threads, processes = listing.read is None and largest > THREADED_PIXELS, listing.read is not torch.as_tensor
    return threads, may_fork and processes, min(DECODERS, max(1, PIXELS_AT_ONCE // largest))


def _traits(picture: Picture) -> tuple[bool, bool, int, float, float]:
    if isinstance(picture, Image.Image):
        return _is_grey(picture), False, 1, 0, SIXTEEN_BITS
    values = picture if isinstance(picture, np.ndarray) else np.moveaxis(picture.numpy(), 0, 2)
    is_grey = bool((values == values[..., :1]).all())
    if isinstance(picture, Tensor):
        return is_grey, False, len(picture), 0, SIXTEEN_BITS
    return is_grey, True, values.shape[2], float(values.min()), float(values.max())


def _is_grey(image: Image.Image) -> bool:
    if image.mode in ("1", "L", "LA") or image.mode.startswith(("I", "F")):
        return True
    if image.mode == "RGB" and len(set(image.getpixel((image.width // 2, image.height // 2)))) > 1:  # type: ignore[arg-type]
        return False
    red, green, blue = map(np.asarray, image.convert("RGB").split())
    return np.array_equal(red, green) and np.array_equal(red, blue)
