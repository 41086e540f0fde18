"""Whole jobs and studies: plain configuration in, a folder of results out."""

# A configuration or a checkpoint finds a class, and a module its Method, only among those that have been imported.
import lightning_autonet.enas.backbone
import lightning_autonet.enas.method
import lightning_autonet.matching.method
import lightning_autonet.randwire.backbone
import lightning_autonet.randwire.method  # noqa: F401
