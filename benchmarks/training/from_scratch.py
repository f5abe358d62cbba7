"""Our training defaults against nanoGPT's CPU recipe, in equal time and in an eighth of it.

    python benchmarks/training.py tinyshakespeare.txt

All at 4 layers, 4 heads, width 128 and context 64, by character. The baseline is that recipe given as
options to our own trainer. Times are the training loop's, with its evaluations and saves; losses are
over the whole last tenth of the text.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from gptserve_model.loading import load_model
from gptserve_model.training.loop import train
from gptserve_model.training.settings import TrainSettings

SHAPE = {"layers": 4, "heads": 4, "width": 128, "context": 64, "device": "cpu"}
BASELINE = {"arch": "gpt2", "steps": 2000, "batch": 12, "dropout": 0.0, "precision": "float32"}
BASELINE |= {"optimizer": "adamw", "learning_rate": 1e-3, "schedule": "cosine"}


def measure(label: str, texts: list[Path], options: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "model.safetensors")
        result = train(texts, out, TrainSettings(**SHAPE, **options))
        size = load_model(out).parameters
    assert result
    print(
        f"| {label} | {size:,} | {result.step} | {result.seconds:.1f} | {result.validation_loss:.4f} |",
        flush=True,
    )
    return result.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts", type=Path, nargs="+")
    texts = parser.parse_args().texts
    print("| Recipe | Parameters | Steps | Seconds | Validation loss |\n|---|---|---|---|---|")
    seconds = measure("nanoGPT's", texts, BASELINE)
    measure("Defaults, an eighth of the time", texts, {"minutes": seconds / 8 / 60})
    measure("Defaults, the same time", texts, {"minutes": seconds / 60})


if __name__ == "__main__":
    main()
