"""The docs site. Its source folder is the repository's root, so relative links mean what they do on a git host."""

import re
import shutil
from importlib.metadata import version as version_of
from pathlib import Path

import lightning_autonet

ROOT = Path(__file__).parents[1]

project = "lightning-autonet"
release = version_of(project)
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*.md"]
exclude_patterns = [".*", "build", "data", "runs"]  # Sphinx would list all their files, .venv's included
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 4
smartquotes = False  # they would turn --option into a dash

# Lightning's hooks, and methods that only the package calls.
INTERNAL = "training_step, optimizer_step, fit_to_data, as_input, samplers, survey, module"
autodoc_default_options = {"exclude-members": INTERNAL}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_copy_source = html_show_copyright = False


def reference_entry(link):
    name = link[1]
    is_class = isinstance(getattr(lightning_autonet, name), type)
    directive = "autoclass:: {}\n   :members:" if is_class else "autofunction:: {}"
    return "```{eval-rst}\n.. " + directive.format(f"lightning_autonet.{name}") + "\n```"


def navigation(readme):
    """List every other page: first those in the README's table of pages, in its order."""
    in_table = re.findall(r"^\| \[[^]]+\]\(([\w/-]+)\.md\)", readme, re.MULTILINE)
    files = (file for pattern in include_patterns for file in sorted(ROOT.glob(pattern)))
    pages = dict.fromkeys([*in_table, *(file.relative_to(ROOT).with_suffix("").as_posix() for file in files)])
    return "\n```{toctree}\n:hidden:\n" + "".join(f"{page}\n" for page in pages if page != root_doc) + "```\n"


def adapt_page(app, page, source):
    """Add what only the site needs, so that the pages themselves stay plain Markdown."""
    text, folder = source[0], (ROOT / page).parent
    if page == "docs/api":
        text = re.sub(r"^- \[`(\w+)`\]\(.+\)$", reference_entry, text, flags=re.MULTILINE)
    # A link to a file becomes a download. A site has nothing to show for a folder, so such a link keeps only its text.
    text = re.sub(r"\[([^]]+)\]\(([\w./-]+)\)", lambda link: link[1] if (folder / link[2]).is_dir() else link[0], text)
    source[0] = text + navigation(text) if page == root_doc else text


def add_index(app, error):
    if error is None:
        shutil.copyfile(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", adapt_page)
    app.connect("build-finished", add_index)
