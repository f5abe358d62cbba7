"""The process that runs the author's code. It reads a job in the folder it is given, and answers there."""

import logging
import sys
from logging.handlers import BufferingHandler
from pathlib import Path

import torch

from gptserve_model.errors import GptserveError
from gptserve_model.formats.checkpoint import save_checkpoint
from gptserve_model.importing.source.classes import explained
from gptserve_model.importing.source.investigation import Investigation
from gptserve_model.importing.source.job import JOB_FILE, MODEL_FILE, OUTCOME_FILE, Job, Outcome
from gptserve_model.model import Model


def do_job(folder: Path) -> Outcome:
    job = Job.model_validate_json((folder / JOB_FILE).read_bytes())
    job.add_packages()
    try:
        result = Investigation(job).run()
        if not isinstance(result, Model):
            return Outcome(recipe=result)
        save_checkpoint(result, folder / MODEL_FILE)
    except (GptserveError, OSError) as error:
        return Outcome(error=str(error))
    except Exception as error:  # The author's code can raise anything.
        return Outcome(error=f"the model in {job.source.name} failed: {explained(error)}")
    return Outcome()


def main(folder: Path) -> None:
    messages, log = BufferingHandler(sys.maxsize), logging.getLogger("gptserve_model")
    log.addHandler(messages)
    log.setLevel(logging.INFO)
    # The GPU is hidden, and a function of the user's may load a checkpoint that was saved on one.
    torch.serialization.register_package(0, lambda _: None, lambda storage, _: storage)
    outcome = do_job(folder)
    outcome.messages = [(record.levelno, record.getMessage()) for record in messages.buffer]
    (folder / OUTCOME_FILE).write_text(outcome.model_dump_json(), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
