"""One pass of TRL's SFTTrainer with peft over a file of conversations. It runs in the peer's environment.

It evaluates nothing and saves only the final adapter, so all of its time goes to training.
"""

import argparse
import json

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("conversations")
    parser.add_argument("out")
    parser.add_argument("rank", type=int)
    parser.add_argument("settings", type=json.loads, help="Arguments of SFTConfig, as a JSON object.")
    options = parser.parse_args()

    # In this form TRL puts the loss on the answer, whether or not the chat template marks it.
    records = Dataset.from_json(options.conversations).map(
        lambda record: {"prompt": record["messages"][:-1], "completion": record["messages"][-1:]},
        remove_columns="messages",
    )
    settings = {"num_train_epochs": 1, "use_cpu": True, "save_strategy": "no", "report_to": "none"}
    settings |= options.settings
    dtype = torch.bfloat16 if settings["bf16"] else torch.float32
    trainer = SFTTrainer(
        options.model,
        SFTConfig(options.out, model_init_kwargs={"dtype": dtype}, disable_tqdm=True, **settings),
        train_dataset=records,
        peft_config=LoraConfig(
            r=options.rank, lora_alpha=2 * options.rank, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
    )
    trainer.train()
    trainer.save_model(options.out)


if __name__ == "__main__":
    main()
