import numpy as np
import pytest
import tifffile

from lightning_autonet.report.labelling import _thumbnail


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("bands", [1, 2, 5])
def test_a_thumbnail_has_the_pictures_shape_whatever_its_bands(bands, dtype):
    values = np.random.default_rng(0).integers(0, 250, (bands, 40, 60)).astype(dtype)
    tifffile.imwrite("picture.tif", values, photometric="minisblack")
    assert _thumbnail("picture.tif", 30).size == (30, 20)
