"""Send a server of its own 20,000 mixed requests, with hang-ups and bad input, and check every answer.

    python benchmarks/soak.py [MODEL] [--requests N]

Right answers come from a second engine with no cache and no speculation, one request at a time. It fails
on a wrong answer, on anything left behind, or if memory grows. It needs Linux, for the process's figures.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
from httpx_sse import aconnect_sse
from prometheus_client.parser import text_string_to_metric_families

import gptserve

CLIENTS, SAMPLES, TIMEOUT_SECONDS = 24, 10, 3600
MAX_GROWTH = 1.03  # of resident memory, over the second half
STYLES = [
    {},
    {"temperature": 0},
    {"top_k": 40, "temperature": 0.8},
    {"top_p": 0.9, "repetition_penalty": 1.2},
    {"stop": ["the", "."], "logprobs": 3},
    {"regex": "[A-Z][a-z]{2,9}( [a-z]{1,9}){1,5}"},
    {"json_schema": {"type": "array", "items": {"type": "integer"}, "maxItems": 4}},
]
BAD = [
    b"",
    b"{",
    b"[" * 5000,
    b'{"prompt": [-1]}',
    b'{"prompt": "\\ud800"}',
    b'{"prompt": "a", "top_p": NaN}',
]
BAD += [b'{"prompt": "a", "regex": "("}', b'{"prompt": "a", "max_tokens": 1e9}']


def make_jobs(name: str | None, rng: random.Random) -> list[tuple[dict, str]]:
    """Bodies, each with its text. Prompts share beginnings, and some answers pass the context's end."""
    with gptserve.load(name, speculation=False, prefix_cache=False) as model:
        texts = [
            model.generate("A", seed=seed, max_tokens=250, ignore_eos=True).token_ids for seed in range(40)
        ]
        bodies = [
            {
                "prompt": rng.choice(texts)[: rng.randint(1, 220)],
                "max_tokens": rng.randint(1, 48),
                "seed": seed,
            }
            | rng.choice(STYLES)
            for seed in range(400)
        ]
        return [(body, model.generate(**body).text) for body in bodies]


async def one_request(http: httpx.AsyncClient, rng: random.Random, body: dict, right: str) -> str:
    kind = rng.choices(["plain", "stream", "choices", "bad", "hang-up", "cut stream"], [6, 6, 2, 2, 3, 1])[0]
    if kind == "plain":
        ok = (await http.post("/generate", json=body)).json()["text"] == right
    elif kind == "choices":
        ok = (await http.post("/v1/completions", json=body | {"n": 3})).json()["choices"][0]["text"] == right
    elif kind == "bad":
        ok = (
            await http.post(rng.choice(["/generate", "/v1/completions"]), content=rng.choice(BAD))
        ).status_code == 400
    elif kind == "hang-up":
        data, ok = json.dumps(body | {"max_tokens": 5000, "stream": rng.random() < 0.5}).encode(), True
        _, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
        writer.write(b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(data))
        writer.write(data[: rng.choice([None, None, -5])])
        await asyncio.sleep(rng.random() / 50)
        writer.close()
    else:
        text = ""
        async with aconnect_sse(http, "POST", "/generate", json=body) as source:
            async for event in source.aiter_sse():
                text += "" if event.data == "[DONE]" else event.json()["text"]
                if kind == "cut stream":
                    break
        ok = text == right if kind == "stream" else right.startswith(text)
    return kind if ok else "WRONG"


async def figures(url: str) -> dict[str, float]:
    await asyncio.sleep(1)  # for the last hang-ups to be seen
    async with httpx.AsyncClient(base_url=url, trust_env=False) as http:
        families = text_string_to_metric_families((await http.get("/metrics")).text)
    return {sample.name: sample.value for family in families for sample in family.samples}


async def soak(url: str, jobs: list[tuple[dict, str]], requests: int, rng: random.Random) -> list[str]:
    """Returns what went wrong."""
    outcomes, samples = Counter(), []

    async def client(count: int) -> None:
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=120) as http:
            for _ in range(count):
                outcomes[await one_request(http, rng, *rng.choice(jobs))] += 1

    idle = await figures(url)
    for _ in range(SAMPLES):
        await asyncio.gather(*(client(-(-requests // (SAMPLES * CLIENTS))) for _ in range(CLIENTS)))
        samples.append(now := await figures(url))
        print(
            f"{outcomes.total():6} requests, {now['process_resident_memory_bytes'] / 1e6:.0f} MB", flush=True
        )
    print(dict(outcomes))
    held = [
        "gptserve_requests_running",
        "gptserve_requests_waiting",
        "gptserve_kv_blocks_used",
        "process_open_fds",
    ]
    problems = [f"{name} is {now[name]}" for name in held if now[name] > idle[name] + name.endswith("fds")]
    if (
        now["process_resident_memory_bytes"]
        > MAX_GROWTH * samples[SAMPLES // 2 - 1]["process_resident_memory_bytes"]
    ):
        problems.append("memory grew")
    return problems + ["wrong answers"] * ("WRONG" in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="shakespeare")
    parser.add_argument("--requests", type=int, default=20_000)
    args, rng = parser.parse_args(), random.Random(0)
    jobs = make_jobs(args.model, rng)
    command = [sys.executable, "-m", "gptserve", "serve", args.model, "--host", "127.0.0.1", "--port", "0"]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file) as server:
        try:
            while not (ready := re.search(r"Ready at (\S+)", log := Path(file.name).read_text())):
                if server.poll() is not None:
                    sys.exit(log)
                time.sleep(0.1)
            problems = asyncio.run(
                asyncio.wait_for(soak(ready[1], jobs, args.requests, rng), TIMEOUT_SECONDS)
            )
        finally:
            server.terminate()
        problems += re.findall(r"Traceback|status=5\d\d", Path(file.name).read_text())[:1]
    sys.exit("; ".join(problems) or print("No wrong answer, nothing left behind, and memory is flat."))


if __name__ == "__main__":
    main()
