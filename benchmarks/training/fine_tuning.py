"""`gptserve train --lora` against one pass of TRL's SFTTrainer with peft, on the same conversations.

    python -m benchmarks.training.fine_tuning train.jsonl validation.jsonl path/to/trl/python --steps 40

Each line of the files has `messages`, with one answer. transformers scores every adapter, on the answers
with their end of turn. Our time includes our own validation and the merged checkpoint, and TRL's has
neither. The model is downloaded and converted beforehand.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.training.measuring import GPTSERVE, KEEP_FREED_MEMORY, Measured, measure

RANK = 16
# These were the fastest tried that cut no conversation. Padded batches took 1.2 to 1.6 times as long.
TRL_SETTINGS = {"packing": True, "max_length": 512, "gradient_checkpointing": False}
TRL_SETTINGS |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}


def answers_loss(name: str, adapter: Path | None, validation: Path) -> float:
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if adapter:
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    losses = []
    for line in validation.read_text(encoding="utf-8").splitlines():
        messages = json.loads(line)["messages"]
        start = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        ids = torch.tensor(ids[: ids.index(tokenizer.eos_token_id, start) + 1])
        with torch.no_grad():
            logits = model(ids[None, :-1]).logits[0, start - 1 :]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none"))
    return float(torch.cat(losses).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("training", type=Path)
    parser.add_argument("validation", type=Path)
    parser.add_argument("peer_python", help="A Python that has trl and peft.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, nargs="+", default=[40], help="Our budgets.")
    parser.add_argument("--rates", type=float, nargs="+", default=[2e-4], help="TRL's learning rates.")
    parser.add_argument("--bfloat16", action="store_true", help="For TRL, on a CPU that multiplies it.")
    options = parser.parse_args()
    conversion = f"from gptserve_model.loading import load_model; load_model({options.model!r})"
    measure([sys.executable, "-c", conversion])

    with tempfile.TemporaryDirectory() as scratch:
        runs: dict[str, tuple[Measured, Path]] = {}
        for steps in options.steps:
            out, adapter = Path(scratch, f"{steps}.safetensors"), Path(scratch, f"ours-{steps}")
            command = [*GPTSERVE, "train", options.training, "--validation-file", options.validation]
            command += ["--init", options.model, "--lora", RANK, "--out", out]
            runs[f"gptserve, {steps} steps"] = (
                measure([*command, "--steps", steps, "--device", "cpu"]),
                adapter,
            )
            measure([*GPTSERVE, "export", out, "--adapter", "--out", adapter])
        for rate in options.rates:
            adapter, script = Path(scratch, f"trl-{rate}"), Path(__file__).with_name("trl_peer.py")
            settings = json.dumps(TRL_SETTINGS | {"learning_rate": rate, "bf16": options.bfloat16})
            command = [options.peer_python, script, options.model, options.training, adapter, RANK, settings]
            runs[f"TRL, at a rate of {rate:g}"] = measure(command, variables=KEEP_FREED_MEMORY), adapter

        print("| Trainer | Seconds | Peak MB | Validation loss |\n|---|---|---|---|")
        print(f"| None | | | {answers_loss(options.model, None, options.validation):.4f} |")
        for name, (run, adapter) in runs.items():
            loss = answers_loss(options.model, adapter, options.validation)
            print(f"| {name} | {run.seconds:.0f} | {run.megabytes:,.0f} | {loss:.4f} |", flush=True)


if __name__ == "__main__":
    main()
