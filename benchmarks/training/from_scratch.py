"""`gptserve train` against nanoGPT's own script, with the CPU recipe from its README.

    python -m benchmarks.training.from_scratch tinyshakespeare.txt path/to/nanoGPT --steps 100 150

Both train by character at 4 layers, 4 heads, width 128 and context 64, and are scored over the whole last
tenth. Our time includes tokenizing and that score, and nanoGPT's includes neither. Half of our runs come
before its run and half after, and the table has their mean.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import mean

from benchmarks.training.measuring import GPTSERVE, KEEP_FREED_MEMORY, Measured, measure

NANOGPT_RECIPE = [
    "config/train_shakespeare_char.py", "--device=cpu", "--compile=False", "--eval_iters=20",
    "--log_interval=1", "--block_size=64", "--batch_size=12", "--n_layer=4", "--n_head=4", "--n_embd=128",
    "--max_iters=2000", "--lr_decay_iters=2000", "--dropout=0.0",
]  # fmt: skip
NANOGPT_SCORE = """
import numpy, torch
from model import GPT, GPTConfig
saved = torch.load("out-shakespeare-char/ckpt.pt")
model = GPT(GPTConfig(**saved["model_args"])).eval().requires_grad_(False)
model.load_state_dict(saved["model"])
ids = torch.from_numpy(numpy.fromfile("data/shakespeare_char/val.bin", numpy.uint16).astype(numpy.int64))
windows = ids.unfold(0, 65, 64)
total = sum(model(part[:, :-1], part[:, 1:].contiguous())[1] * len(part) for part in windows.split(32))
print("validation loss of", float(total / len(windows)))
"""
OUR_SHAPE = ["--layers", 4, "--heads", 4, "--width", 128, "--context", 64, "--batch", 16]
LOSS = "validation loss of"


def train_nanogpt(text: Path, checkout: Path) -> tuple[Measured, float]:
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(checkout, Path(scratch, "nanoGPT"), ignore=shutil.ignore_patterns(".git"))
        shutil.copy(text, copy / "data/shakespeare_char/input.txt")
        measure([sys.executable, "data/shakespeare_char/prepare.py"], copy)
        run = measure([sys.executable, "train.py", *NANOGPT_RECIPE], copy, KEEP_FREED_MEMORY)
        return run, measure([sys.executable, "-c", NANOGPT_SCORE], copy).number_after(LOSS)


def train_ours(text: Path, steps: int, seed: int) -> Measured:
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--split", "last", "--device", "cpu", "--steps", steps, "--seed", seed, *OUR_SHAPE]
        command = [*GPTSERVE, "train", text, "--out", Path(scratch, "model.safetensors"), *options]
        return measure(command, variables={"XDG_CACHE_HOME": scratch})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("nanogpt", type=Path, help="A checkout of nanoGPT, which is left as it is.")
    parser.add_argument("--steps", type=int, nargs="+", default=[100], help="Our budgets.")
    options = parser.parse_args()

    before = [train_ours(options.text, steps, 0) for steps in options.steps]
    peer, peer_loss = train_nanogpt(options.text, options.nanogpt)
    after = [train_ours(options.text, steps, 1) for steps in options.steps]

    print("| Trainer | Seconds | Times as fast | Peak MB | Validation loss |\n|---|---|---|---|---|")
    print(f"| nanoGPT, 2,000 steps | {peer.seconds:.1f} | | {peer.megabytes:.0f} | {peer_loss:.3f} |")
    for steps, *runs in zip(options.steps, before, after, strict=True):
        seconds, megabytes = mean(run.seconds for run in runs), max(run.megabytes for run in runs)
        losses = ", ".join(f"{run.number_after(LOSS):.3f}" for run in runs)
        ratio = peer.seconds / seconds
        print(f"| gptserve, {steps:,} steps | {seconds:.1f} | {ratio:.1f} | {megabytes:.0f} | {losses} |")


if __name__ == "__main__":
    main()
