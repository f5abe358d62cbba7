"""OpenVINO GenAI's continuous batching, as a peer for compare.py. Run it in its own environment.

optimum-cli export openvino -m MODEL --task text-generation-with-past --weight-format fp32 FOLDER
python benchmarks/openvino_peer.py FOLDER f32    # or bf16
"""

import json
import statistics
import sys
import time

import openvino_genai as genai


def run(pipeline, prompts: list[str], clients: int, tokens: int) -> tuple[float, float]:
    """Tokens a second, and the median milliseconds to a first token."""
    config = genai.GenerationConfig(
        max_new_tokens=tokens, ignore_eos=True, do_sample=True, temperature=0.8, top_k=40
    )
    config.apply_chat_template = False
    pending, running, waits, produced = list(enumerate(prompts)), {}, {}, 0
    started = time.perf_counter()
    while pending or running:
        while pending and len(running) < clients:
            number, prompt = pending.pop(0)
            running[number] = time.perf_counter(), pipeline.add_request(number, prompt, config)
        pipeline.step()
        for number, (sent, handle) in list(running.items()):
            while handle.can_read():
                produced += sum(len(output.generated_ids) for output in handle.read().values())
                waits.setdefault(number, time.perf_counter() - sent)
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                del running[number]
    return produced / (time.perf_counter() - started), 1000 * statistics.median(waits.values())


def main() -> None:
    folder, precision = sys.argv[1:]
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 2  # GB
    pipeline = genai.ContinuousBatchingPipeline(
        folder, scheduler, "CPU", {"INFERENCE_PRECISION_HINT": precision}
    )
    for line in sys.stdin:
        print(json.dumps(run(pipeline, *json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
