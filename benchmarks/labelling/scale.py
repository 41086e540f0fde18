"""The real command on many files. DINOv2 runs at 28 pixels, where it has the same features and fills a cache sooner."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import unpacked
from lightning_autonet.cli import main

SHOTS, COPIES = 5, 10
# A child starts with the peak of its parent, so a small one stands between.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""


def measure(data: Path, work: Path) -> list[dict[str, Any]]:
    root = unpacked(data / "cifar10-jpeg.tar.xz", work).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        command = ["classify", "--image_size=28", "--device=cpu", f"--output={folder / 'labels.csv'}"]
        command += [f"--{name}={folder / name}" for name in ("support", "cache")]
        *first, last = sorted((root / "train").iterdir())
        seconds = []
        for classes in (first, [last]):
            for source in classes:
                (folder / "support" / source.name).mkdir(parents=True)
                for file in sorted(source.iterdir())[:SHOTS]:
                    shutil.copy(file, folder / "support" / source.name)
            start = time.process_time()
            main([*command, f"--images={root / 'test'}"])
            seconds.append(time.process_time() - start)

        (folder / "many").mkdir()
        for number in range(COPIES):
            (folder / "many" / str(number)).symlink_to(root / "test")
        program = [sys.executable, "-c", PEAK, sys.executable, "-m", "lightning_autonet"]
        peaks = [
            float(subprocess.check_output([*program, *command, f"--images={folder / 'many'}", *more]).split()[-1])
            for more in ([], ["--transductive", "--reject_unknown", f"--report={folder / 'report.html'}"])
        ]
    return [
        {
            "name": "matching-photos-relabel",
            "measure": "CPU seconds to label 10,000 files after adding a class, with a warm cache against an empty one",
            "ours": seconds[1],
            "baseline": seconds[0],
            "ratio": seconds[0] / seconds[1],
        },
        {
            "name": "matching-photos-memory",
            "measure": "peak MB for 100,000 files with --transductive, --reject_unknown and --report, against none",
            "ours": peaks[1],
            "baseline": peaks[0],
            "ratio": peaks[0] / peaks[1],
        },
    ]
