"""Installing the peers apart from our own dependencies. None of them resolves, or runs, on today's stack as it is."""

import subprocess
import sys
from pathlib import Path

PACKAGES = """
nni==3.0 tianshou==0.4.11 easyfsl==1.5.0 gym gym-notices
absl-py astor cloudpickle colorama h5py json-tricks llvmlite numba nvidia-ml-py pandas prettytable psutil
python-dateutil pytz schema six tensorboard typeguard<4.1.3 wcwidth websockets
"""


def install(folder: Path, *packages: str) -> None:
    """By default the peers of the speed benchmark."""
    if not (folder / "installed").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder)]
        subprocess.run([*pip, *(packages or PACKAGES.split())], check=True)
        if not packages:
            subprocess.run([*pip, "-C--build-option=build_ext", "learn2learn==0.2.0"], check=True)
        (folder / "installed").touch()
    sys.path.append(str(folder))  # which the processes of both sides inherit


if __name__ == "__main__":
    install(Path(sys.argv[1]))
