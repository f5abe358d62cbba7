"""Tokens per second on a GPU, beside transformers' `generate` with a static cache and torch.compile.

    python benchmarks/gpu.py

Both run in process, on the same random weights: 60 tokens in, 128 out, temperature 0.8, top-k 40.
Each shape is compiled in a process of its own, all at once; then they are timed one at a time.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers

import gptserve

PROMPT_TOKENS = 60
SAMPLING = {"temperature": 0.8, "top_k": 40}
TURNS = 3
COMPILE_SECONDS = 1800
SHAPES: dict[str, dict[str, Any]] = {
    "10M": {
        "model_type": "gpt2",
        "n_layer": 6,
        "n_embd": 384,
        "n_head": 6,
        "n_positions": 256,
        "vocab_size": 512,
    },
    "GPT-2": {"model_type": "gpt2"},
    "1B": {"model_type": "llama", "num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192}
    | {
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
        "tie_word_embeddings": True,
    },
}


def seconds(run: Callable[[], object]) -> float:
    """`run` must wait for its own result."""
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def memory_bandwidth(device: str) -> float:
    """Bytes a second, read and written, in a copy that is far larger than the caches."""
    source = torch.rand(1 << 27, device=device)
    target = torch.empty_like(source)

    def copy_ten_times() -> float:
        for _ in range(10):
            target.copy_(source)
        return target[0].item()

    return 20 * source.nbytes / min(seconds(copy_ten_times) for _ in range(TURNS))


def measure(shape: str, args: argparse.Namespace, bandwidth: float, compiled: Any, alone: Any) -> list[str]:
    """One shape's rows of the table."""
    try:
        cases = prepare(shape, args)
    except BaseException:
        compiled.abort()
        raise
    compiled.wait(COMPILE_SECONDS)
    rows = []
    with alone:
        for clients, ours, theirs, step_bytes, memory in cases:
            turns = [(seconds(ours), seconds(theirs)) for _ in range(1 + TURNS)][1:]
            our_time, their_time = map(statistics.median, zip(*turns, strict=True))
            tokens, share = clients * args.tokens, step_bytes * args.tokens / our_time / bandwidth
            figures = f"{tokens / our_time:.0f} | {tokens / their_time:.0f} | {their_time / our_time:.2f}"
            rows.append(f"| {shape} | {clients} | {figures} | {share:.0%} | {memory / 1e9:.2f} |")
    return rows


def prepare(shape: str, args: argparse.Namespace) -> list[tuple[Any, ...]]:
    """For each client count: both generators, warm; the bytes that a step must read; and our memory."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    gpu = args.device == "cuda"
    dtype = "float16" if gpu and not torch.cuda.is_bf16_supported(including_emulation=False) else "bfloat16"
    with torch.device(args.device):
        config = transformers.AutoConfig.for_model(**SHAPES[shape])
        peer = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    peer.generation_config.eos_token_id = None
    weight_bytes = sum(parameter.nbytes for parameter in peer.parameters())
    heads = config.num_attention_heads
    kv_width = config.hidden_size // heads * getattr(config, "num_key_value_heads", heads)
    kv_bytes = (
        2 * 2 * kv_width * config.num_hidden_layers * (PROMPT_TOKENS + args.tokens / 2)
    )  # mean, a client

    cases, engines = [], {}
    with tempfile.TemporaryDirectory() as folder:
        peer.save_pretrained(folder)
        for max_batch in {max(64, clients) for clients in args.clients}:  # 64 is the default
            before = torch.cuda.memory_allocated()
            engine = gptserve.load(folder, device=args.device, dtype=dtype, max_batch=max_batch)
            if engine.backend != args.device:
                raise SystemExit(f"gptserve fell back to its {engine.backend} backend")
            engines[max_batch] = engine, torch.cuda.memory_allocated() - before

    for clients in args.clients:
        prompts = torch.randint(config.vocab_size, (clients, PROMPT_TOKENS))
        engine, memory = engines[max(64, clients)]

        def ours(engine: Any = engine, prompts: Any = prompts.tolist()) -> None:  # noqa: B008
            answers = engine.generate(prompts, max_new_tokens=args.tokens, ignore_eos=True, **SAMPLING)
            assert {len(answer.token_ids) for answer in answers} == {args.tokens}

        def theirs(prompts: Any = prompts.to(args.device)) -> None:  # noqa: B008
            ids = peer.generate(
                prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=args.tokens, do_sample=True,
                cache_implementation="static", compile_config=transformers.CompileConfig(dynamic=False),
                **SAMPLING,
            ).cpu()  # fmt: skip
            assert ids.shape[1] == PROMPT_TOKENS + args.tokens

        theirs()
        cases.append((clients, ours, theirs, weight_bytes + clients * kv_bytes, memory))
    if gpu and not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
        raise SystemExit("transformers did not compile the model, so the comparison would be unfair")
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the script out"
    )
    args = parser.parse_args()
    bandwidth = memory_bandwidth(args.device)
    torch.cuda.empty_cache()
    name = torch.cuda.get_device_name() if args.device == "cuda" else "CPU, with transformers not compiled"
    print(f"{name}; torch {torch.__version__}; measured memory bandwidth {bandwidth / 1e9:.0f} GB/s\n")
    print(
        "| Shape | Clients | gptserve, tokens/s | transformers | Ratio | Bandwidth used | Our tensors, GB |"
    )
    print("|---|---|---|---|---|---|---|", flush=True)
    spawning = multiprocessing.get_context("spawn")
    with spawning.Manager() as manager, ProcessPoolExecutor(len(args.shapes), spawning) as pool:
        shared = (args, bandwidth, manager.Barrier(len(args.shapes)), manager.Lock())
        jobs = [pool.submit(measure, shape, *shared) for shape in args.shapes]
        failures = [error for job in jobs if (error := job.exception())]
        if failures:
            raise BaseExceptionGroup("the benchmark failed", failures)
        print("\n".join(row for job in jobs for row in job.result()))


if __name__ == "__main__":
    main()
