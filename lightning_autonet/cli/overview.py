"""What can be said without importing torch: the commands, and the presets."""

from lightning_autonet.core.presets import preset_files

PROGRAM, ABOUT = "lightning-autonet", "ENAS, RandWire and Matching Networks."
SUMMARIES = {
    "run": "Do the whole job: search if need be, train, test and report.",
    "compare": "Run a job over several seeds beside its baselines, and say which won.",
    "classify": "Label new images, with a trained model or from a few examples.",
    "estimate": "Say how well some examples will label new images.",
    "export": "Write a model that runs without this package.",
    "fit": "Only train: for ENAS, search.",
    "validate": "Score a checkpoint on the validation data.",
    "test": "Score a checkpoint on its test data, or on a new labelled folder.",
    "predict": "Write a checkpoint's predictions for the test data.",
    "derive": "Derive an architecture from the checkpoint of an ENAS search.",
    "damage": "Measure what a trained RandWire loses with each node and edge.",
    "draw": "Draw an ENAS architecture, or the wiring of a RandWire.",
    "presets": "List the presets that --config takes by name.",
}


def print_help() -> None:
    print(f"usage: {PROGRAM} COMMAND [OPTIONS]\n\n{ABOUT}\n\ncommands:")
    for name, summary in SUMMARIES.items():
        print(f"  {name:10}{summary}")
    print(f"\n{PROGRAM} COMMAND --help lists a command's options.")


def presets() -> None:
    for name, path in preset_files().items():
        print(f"{name:26}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")
