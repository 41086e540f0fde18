import functools
import os
import shutil
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the tests themselves run in parallel


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test starts seeded, in an empty folder, and leaves no environment variable of Lightning's behind."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(int(os.environ.get("AUTONET_TEST_SEED", 0)))  # other seeds show whether a test has a margin
    before = dict(os.environ)
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
    os.environ.update({f"WANDB_{name}_DIR": str(tmp_path / "wandb-home") for name in ("CACHE", "CONFIG", "DATA")})
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])  # for the tests' own callbacks in other processes
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def quick_reports(monkeypatch):
    """For tests that look at neither: rendering a report's plots and timing its model take half of a brief run."""
    monkeypatch.setattr("lightning_autonet.report.html.as_svg", lambda figure: "<svg/>")
    monkeypatch.setattr("lightning_autonet.core.latency.find_spec", lambda name: None)  # as without the onnx extra


@pytest.fixture(scope="session")
def real_data():
    if "AUTONET_TEST_DATA" not in os.environ:
        pytest.skip("AUTONET_TEST_DATA does not name a folder with the real data sets")
    return Path(os.environ["AUTONET_TEST_DATA"])


@pytest.fixture(scope="session")
def treebank(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("treebank")
    shutil.unpack_archive(real_data / "ptb.tar.xz", folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def downloads():
    if "AUTONET_TEST_DOWNLOADS" not in os.environ:
        pytest.skip("AUTONET_TEST_DOWNLOADS is not set, so nothing is downloaded")


@pytest.fixture(scope="session")
def pretrained(downloads):
    return "timm/resnet18.a1_in1k"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A folder, and the loopback URL that serves it."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    folder = tmp_path / "served"
    folder.mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{http.server_port}"
        http.shutdown()
