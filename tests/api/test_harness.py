"""lm-evaluation-harness scores our server as it scores the same model through transformers."""

import json
import os
import subprocess
import sys

import pytest

from gptserve_model.formats.huggingface.exporting import export_folder
from gptserve_model.loading import load_model
from tests.support.running import serving

pytestmark = pytest.mark.network
QUESTIONS = [
    {"start": "JULIET:\nO Romeo,", "endings": ["Romeo", "xqzv kk", "my lord"], "answer": 0},
    {"start": "KING:\nMy gracious", "endings": ["zzzz", "lord", "a"], "answer": 1},
    {"start": "To be or not to", "endings": ["be", "the", "café"], "answer": 0},
    {"start": "First Citizen:\nWe are", "endings": ["all", "undone", "!!"], "answer": 1},
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "endings", "doc_to_target": "answer"}
    | {"metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]},
    "write": {"output_type": "generate_until", "doc_to_target": "{{endings[answer]}}"}
    | {"generation_kwargs": {"until": [","], "max_gen_toks": 20}, "metric_list": [{"metric": "exact_match"}]},
    "predict": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "start"}
    | {"metric_list": [{"metric": "bits_per_byte"}]},
}


def evaluate(folder, kind, arguments):
    """Each task's scores, and what the model answered to each document."""
    command = [sys.executable, "-m", "lm_eval", "--model", kind, "--model_args", arguments, "--device", "cpu"]
    command += ["--tasks", ",".join(TASKS), "--include_path", folder, "--batch_size", "3", "--log_samples"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    result = subprocess.run(
        [*command, "--output_path", folder / kind], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    (results,) = (folder / kind).rglob("results*.json")
    samples = {
        task: next((folder / kind).rglob(f"samples_{task}*")).read_text().splitlines() for task in TASKS
    }
    replies = {
        task: [json.loads(line)["filtered_resps"] for line in lines] for task, lines in samples.items()
    }
    return json.loads(results.read_text())["results"], replies


def test_a_character_model_gets_the_same_scores(tmp_path):
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.jsonl")}},
    }
    for name, task in TASKS.items():  # JSON is YAML
        (tmp_path / f"{name}.yaml").write_text(
            json.dumps({"task": name, "test_split": "test", "doc_to_text": "start"} | data | task)
        )
    model = load_model()
    export_folder(model, tmp_path / "exported")
    their_scores, their_replies = evaluate(
        tmp_path, "hf", f"pretrained={tmp_path / 'exported'},dtype=float32"
    )
    with serving(model) as client:
        url = client.base_url.join("/v1/completions")
        scores, replies = evaluate(
            tmp_path, "local-completions", f"model=shakespeare,base_url={url},max_length=256"
        )

    for task in TASKS:
        assert scores[task] == pytest.approx(their_scores[task], abs=1e-4)
    assert replies["write"] == their_replies["write"]
    ours, theirs = ([pair for document in r["choose"] for pair in document] for r in (replies, their_replies))
    assert [float(score) for score, _ in ours] == pytest.approx(
        [float(score) for score, _ in theirs], abs=1e-3
    )
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
