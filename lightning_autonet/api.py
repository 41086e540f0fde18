"""The public names, which users import from ``lightning_autonet`` itself."""

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.method import Method, Stage, Trial
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.preprocessing import Preprocessing
from lightning_autonet.core.spec import DataSpec, Normalize
from lightning_autonet.core.supervised import SupervisedModule
from lightning_autonet.data.episodic_datamodule import EpisodicDataModule
from lightning_autonet.data.image_datamodule import ImageDataModule
from lightning_autonet.data.text_datamodule import TextDataModule
from lightning_autonet.data.transforms.augmentation import Augmentation
from lightning_autonet.deploy.classify import classify
from lightning_autonet.deploy.embedding import embed
from lightning_autonet.deploy.estimate import estimate
from lightning_autonet.deploy.export import export
from lightning_autonet.enas.architecture import Architecture
from lightning_autonet.enas.backbone import ENASBackbone
from lightning_autonet.enas.controller import ControllerSettings
from lightning_autonet.enas.decisions import Anchor, Choice, Link, Skips
from lightning_autonet.enas.retrain import ENASRetrain
from lightning_autonet.enas.search import ENASSearch
from lightning_autonet.enas.spaces import MacroSpace, MicroSpace, PretrainedSpace, RecurrentSpace, SearchSpace
from lightning_autonet.experiments.compare import compare
from lightning_autonet.experiments.loading import load
from lightning_autonet.experiments.result import Result
from lightning_autonet.experiments.run import run
from lightning_autonet.matching.module import MatchingNetwork
from lightning_autonet.randwire.backbone import RandWireBackbone
from lightning_autonet.randwire.graphs import BarabasiAlbert, ErdosRenyi, WattsStrogatz, Wiring
from lightning_autonet.randwire.module import RandWire, RandWireGenerator
from lightning_autonet.randwire.network import build_randwire
from lightning_autonet.report.draw import draw
from lightning_autonet.report.page import write_report

__all__ = [
    "Anchor",
    "Architecture",
    "Augmentation",
    "AutonetModule",
    "BarabasiAlbert",
    "Choice",
    "ControllerSettings",
    "DataSpec",
    "ENASBackbone",
    "ENASRetrain",
    "ENASSearch",
    "EpisodicDataModule",
    "ErdosRenyi",
    "ImageDataModule",
    "InputError",
    "Link",
    "MacroSpace",
    "MatchingNetwork",
    "Method",
    "MicroSpace",
    "Normalize",
    "Preprocessing",
    "PretrainedSpace",
    "RandWire",
    "RandWireBackbone",
    "RandWireGenerator",
    "RecurrentSpace",
    "Result",
    "SearchSpace",
    "Skips",
    "Stage",
    "SupervisedModule",
    "TextDataModule",
    "Trial",
    "WattsStrogatz",
    "Wiring",
    "build_randwire",
    "classify",
    "compare",
    "draw",
    "embed",
    "estimate",
    "export",
    "load",
    "run",
    "write_report",
]
