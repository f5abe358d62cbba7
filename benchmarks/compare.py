"""Compare servers that are already running on this machine, and libraries, under the standard load.

    python benchmarks/compare.py gptserve=8000 llama-server=8080 --text input.txt

Each client streams /v1/completions in a loop: 200 characters in (about 60 tokens), 128 tokens out,
temperature 0.8, top-k 40. Every prompt is a different passage, so a prefix cache does not help.
The peers take turns on the same prompts, because a machine's speed drifts.

In place of a port, give a command such as benchmarks/openvino_peer.py. It gets each turn as a line
of JSON, runs it in its own process with no HTTP, and answers with a line.
"""

import argparse
import asyncio
import itertools
import json
import random
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Run:
    tokens_per_second: float
    first_token_ms: float


async def complete(port: int, prompt: str, tokens: int) -> tuple[float, int]:
    """Seconds to the first event, and the tokens that the server says it generated.

    Plain sockets, since the client shares its cores with the server.
    """
    sampling = {"temperature": 0.8, "top_k": 40, "top_p": 1.0, "min_p": 0.0, "ignore_eos": True}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps({"model": "default", "prompt": prompt, "max_tokens": tokens} | sampling | streaming)
    head = ["POST /v1/completions HTTP/1.1", "Host: 127.0.0.1", "Connection: close"]
    head += ["Content-Type: application/json", f"Content-Length: {len(body)}"]
    sent = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write("\r\n".join([*head, "", body]).encode())
        if b" 200 " not in (status := await reader.readline()):
            raise SystemExit(f"port {port} answered {status.decode().strip()}")
        await reader.readuntil(b"data:")
        waited = time.perf_counter() - sent
        usage = next(line for line in (await reader.read()).splitlines()[::-1] if b'"usage"' in line)
    finally:
        writer.close()
    return waited, json.loads(usage.removeprefix(b"data:"))["usage"]["completion_tokens"]


async def load(port: int, prompts: list[str], clients: int, tokens: int) -> Run:
    pending = iter(prompts)

    async def client() -> list[tuple[float, int]]:
        return [await complete(port, prompt, tokens) for prompt in pending]

    started = time.perf_counter()
    async with asyncio.timeout(TIMEOUT_SECONDS):
        results = [one for many in await asyncio.gather(*(client() for _ in range(clients))) for one in many]
    rate = sum(count for _, count in results) / (time.perf_counter() - started)
    return Run(rate, 1000 * statistics.median(waited for waited, _ in results))


def open_peer(where: str, stack: ExitStack) -> Callable[[list[str], int, int], Run]:
    if where.isdigit():
        return lambda *turn: asyncio.run(load(int(where), *turn))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = stack.enter_context(subprocess.Popen(shlex.split(where), text=True, **pipes))

    def run(*turn: object) -> Run:
        print(json.dumps(turn), file=process.stdin, flush=True)
        return Run(*json.loads(process.stdout.readline()))

    return run


def main(stack: ExitStack) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peers", nargs="+", metavar="NAME=PORT", help="ratios are the first over each other")
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 file to take prompts from")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--turns", type=int, default=3, help="the table has the median turn")
    parser.add_argument("--each", type=int, default=2, help="requests from each client in a turn")
    parser.add_argument("--rounds", type=int, default=1, help="makes each turn this many times longer")
    parser.add_argument("--prompt-chars", type=int, default=200)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128], help="the lengths of the answers")
    parser.add_argument("--seed", type=int, default=0, help="change it to repeat a run on the same servers")
    args = parser.parse_args()
    peers = {name: open_peer(where, stack) for name, _, where in (peer.partition("=") for peer in args.peers)}
    text, rng = args.text.read_text(encoding="utf-8-sig"), random.Random(args.seed)

    def take_turns(clients: int, requests: int, tokens: int) -> dict[str, Run]:
        starts = rng.sample(range(len(text) - args.prompt_chars), requests)
        prompts = [text[start : start + args.prompt_chars] for start in starts]
        runs = {}
        for name, peer in peers.items():
            time.sleep(0.3)  # for the last peer's threads to stop spinning
            runs[name] = peer(prompts, clients, tokens)
        return runs

    take_turns(2, 2, min(args.tokens))  # warm up
    print(
        "| Clients | Tokens out | Server | Tokens/s | Range | First token, ms | Ratio |\n" + "|---" * 7 + "|"
    )
    for clients, tokens in itertools.product(args.clients, args.tokens):
        requests = max(4, args.each * clients) * args.rounds
        turns = [take_turns(clients, requests, tokens) for _ in range(args.turns)]
        rates = {name: [turn[name].tokens_per_second for turn in turns] for name in peers}
        first, *_ = medians = [statistics.median(rates[name]) for name in peers]
        for name, median in zip(peers, medians, strict=True):
            wait = statistics.median(turn[name].first_token_ms for turn in turns)
            spread = f"{min(rates[name]):.0f}-{max(rates[name]):.0f}"
            cells = [clients, tokens, name, f"{median:.1f}", spread, f"{wait:.1f}", f"{first / median:.2f}"]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    with ExitStack() as processes:
        main(processes)
