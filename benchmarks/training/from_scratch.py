"""`gptserve train` against nanoGPT's own script, with the CPU recipe from its README.

    python -m benchmarks.training.from_scratch tinyshakespeare.txt path/to/nanoGPT --steps 100 --seconds 4

All train by character at a context of 64, and are scored over the whole last tenth. With --steps we take
nanoGPT's shape, and with --seconds our default for that budget. Our time includes tokenizing and the score,
and nanoGPT's includes neither. Each of our runs comes before its run and again after, with another seed.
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
SAME_SHAPE = ["--layers", 4, "--heads", 4, "--width", 128, "--batch", 16]
LOSS = "validation loss of"


def train_nanogpt(text: Path, checkout: Path) -> tuple[Measured, float]:
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(checkout, Path(scratch, "nanoGPT"), ignore=shutil.ignore_patterns(".git"))
        shutil.copy(text, copy / "data/shakespeare_char/input.txt")
        measure([sys.executable, "data/shakespeare_char/prepare.py"], copy)
        run = measure([sys.executable, "train.py", *NANOGPT_RECIPE], copy, KEEP_FREED_MEMORY)
        return run, measure([sys.executable, "-c", NANOGPT_SCORE], copy).number_after(LOSS)


def train_ours(text: Path, budget: list[object], seed: int) -> Measured:
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--split", "last", "--device", "cpu", "--context", 64, "--seed", seed, *budget]
        command = [*GPTSERVE, "train", text, "--out", Path(scratch, "model.safetensors"), *options]
        return measure(command, variables={"XDG_CACHE_HOME": scratch})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("nanogpt", type=Path, help="A checkout of nanoGPT, which is left as it is.")
    parser.add_argument("--steps", type=int, nargs="+", default=[100], help="Our budgets at its shape.")
    parser.add_argument(
        "--seconds", type=float, nargs="+", default=[4], help="Our budgets with our defaults."
    )
    options = parser.parse_args()

    budgets = {f"its shape, {steps:,} steps": ["--steps", steps, *SAME_SHAPE] for steps in options.steps}
    budgets |= {
        f"defaults, a budget of {seconds:g} s": ["--minutes", seconds / 60] for seconds in options.seconds
    }
    before = [train_ours(options.text, budget, 0) for budget in budgets.values()]
    peer, peer_loss = train_nanogpt(options.text, options.nanogpt)
    after = [train_ours(options.text, budget, 1) for budget in budgets.values()]

    print("| Trainer | Seconds | Times as fast | Peak MB | Validation loss |\n|---|---|---|---|---|")
    print(f"| nanoGPT, 2,000 steps | {peer.seconds:.1f} | | {peer.megabytes:.0f} | {peer_loss:.3f} |")
    for name, *runs in zip(budgets, before, after, strict=True):
        seconds, megabytes = mean(run.seconds for run in runs), max(run.megabytes for run in runs)
        losses = ", ".join(f"{run.number_after(LOSS):.3f}" for run in runs)
        ratio = peer.seconds / seconds
        print(f"| gptserve, {name} | {seconds:.1f} | {ratio:.1f} | {megabytes:.0f} | {losses} |")


if __name__ == "__main__":
    main()
