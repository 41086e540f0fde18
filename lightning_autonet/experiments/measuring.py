"""Measuring a trained model's size and speed, and describing them."""

from lightning_autonet.core.console import is_main_process, say
from lightning_autonet.core.latency import can_measure_latency, measure_latency
from lightning_autonet.core.method import Method, Results
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.preprocessing import as_pair

COMPARED = ("test/accuracy", "test/balanced_accuracy", "latency_ms", "image_size", "parameters", "macs")


def costs_of(model: AutonetModule) -> Results:
    spec, results = model.spec, dict[str, object](model.cost())
    if spec.text:
        return results
    given = as_pair((spec.preprocessing and spec.preprocessing.image_size) or spec.trained_size or spec.image_size)
    height, width = as_pair(model.input_side or given)
    results["image_size"] = height if height == width else [height, width]
    if can_measure_latency() and is_main_process():
        network, example = (
            Method.of(type(model)).timed_network(model),
            spec.example().new_zeros(1, spec.in_channels, *given),
        )
        try:
            results["latency_ms"] = float(f"{measure_latency(network, example):.3g}")
        except Exception as error:  # a network of the user's own may not export, which must not cost them the run
            say(f"note: there is no latency, since the network does not export ({type(error).__name__})")
    return results


def as_entry(entry: str, results: Results) -> Results:
    """A competing stage's main results, under its name."""
    names = [name for name in results if name in COMPARED or name.startswith("val/")]
    return {f"{entry}/{name.removeprefix('test/')}": results[name] for name in names}


def describe_costs(results: Results) -> list[str]:
    lines = [f"size: {results['parameters']:,} parameters, {results['macs'] / 1e6:,.1f} million multiply-adds"]
    if "image_size" in results:
        lines[0] += " at {} × {} pixels".format(*as_pair(results["image_size"]))
    if "latency_ms" in results:
        lines.append(f"latency: {results['latency_ms']:.3g} ms an image (onnxruntime, one thread of this machine)")
    return lines
