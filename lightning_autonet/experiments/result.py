"""What ``run`` and ``compare`` return."""

import html
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_autonet.core.files import read_text
from lightning_autonet.core.method import Results
from lightning_autonet.experiments.folder import RunFolder


@dataclass(frozen=True)
class Result:
    """What ``run`` and ``compare`` return: a finished job's scores, files and model. A notebook shows its report.

    Attributes:
        results: What results.json holds.
        folder: Where its files are.
        model: The module that was tested. A study has the one that was best in validation.

    Example:
        >>> result = run("randwire/folder", {"data.root": "photos", "trainer.max_epochs": 1, "model.nodes": 5})
        >>> result.results["test/count"], result.model.spec.names
        (4, ('cat', 'dog'))
        >>> (result.folder / "report.html").exists()
        True
    """

    results: Results
    folder: Path
    model: Any = field(repr=False)

    def _repr_html_(self) -> str:
        page = html.escape(read_text(RunFolder(self.folder).report))  # in a frame, which keeps its styles to itself
        return f'<iframe srcdoc="{page}" sandbox style="width: 100%; height: 45rem; border: 0"></iframe>'
