"""Time a running server's features, and what its streams feel when other things happen to it.

    python benchmarks/scenarios.py 8000 --text input.txt [--only features second_turn ...]

`second_turn` needs a chat template, and the others a context of 1,024 tokens or more.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import time
from collections.abc import Awaitable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

STANDARD = {"max_tokens": 128, "temperature": 0.8, "top_k": 40, "ignore_eos": True, "stream": True}
SCHEMA = {"type": "array", "items": {"type": "string", "minLength": 20}, "minItems": 40}
FEATURES = {
    "Top-k 40": {},
    "Not streamed": {"stream": False},
    "Top-p alone": {"top_k": 0, "top_p": 0.9},
    "Penalties": {"repetition_penalty": 1.2, "frequency_penalty": 0.5},
    "20 log-probabilities": {"logprobs": 20},
    "256 stop strings": {"stop": [f"the {number} end" for number in range(256)]},
    "A JSON schema": {"json_schema": SCHEMA},
    "A long regex": {"regex": r"([A-Z][a-z]{1,12}( [a-z]{1,12}){3,9}\. ){40}"},
}


class Answer(NamedTuple):
    status: int
    retry_after: int
    times: list[float]  # from sending to each piece of the body
    body: bytes

    @property
    def tokens(self) -> int:
        return sum(map(int, re.findall(rb'"completion_tokens":(\d+)', self.body)))


class Scenarios:
    def __init__(self, port: int, text: str) -> None:
        self._port, self._text, self._rng = port, text, random.Random()

    async def features(self) -> None:
        print("| Feature | Tokens/s, 1 client | 32 clients |\n|---|---|---|")
        for name, options in FEATURES.items():
            rates = []
            for clients, rounds in ((1, 4), (32, 1)):
                began, tokens = time.perf_counter(), 0
                for _ in range(rounds):
                    tokens += sum(one.tokens for one in await self._streams(clients, **options))
                rates.append(f"{tokens / (time.perf_counter() - began):,.0f}")
            print(f"| {name} | {' | '.join(rates)} |", flush=True)

    async def second_turn(self) -> None:
        cold, warm = [], []
        for _ in range(5):
            opening = json.loads((await self._post("/detokenize", {"tokens": await self._ids(740)})).body)
            body = {"messages": [{"role": "user", "content": opening["prompt"]}], "ignore_eos": True}
            first = await self._post("/v1/chat/completions", body | {"max_tokens": 30})
            body["messages"] += [
                json.loads(first.body)["choices"][0]["message"],
                {"role": "user", "content": "Go on."},
            ]
            warm.append(await self._post("/v1/chat/completions", body | {"max_tokens": 1}))
            body["messages"].insert(0, {"role": "system", "content": self._passage(100)})
            cold.append(await self._post("/v1/chat/completions", body | {"max_tokens": 1}))
        for name, answers in (("cold", cold), ("warm", warm)):
            ms = 1000 * statistics.median(one.times[0] for one in answers)
            print(f"A second turn, {name}: {ms:.0f} ms for {json.loads(answers[-1].body)['usage']}")

    async def long_prompt(self) -> None:
        for _ in range(3):
            body = {"prompt": await self._ids(900), "max_tokens": 1}
            await self._among_streams("a 900-token prompt", self._post("/generate", body))

    async def huge_body(self) -> None:
        for name, prompt in (("text", (self._text * 4)[:3_900_000]), ("ids", [1] * 1_300_000)):
            request = self._encode("/generate", {"prompt": prompt, "max_tokens": 1})
            await self._among_streams(f"4 MB of {name}", self._send(request))

    async def overload(self) -> None:
        """For a server with --max-batch 32 --max-queue 0. Refused clients come back after Retry-After."""

        async def client(until: float) -> list[Answer]:
            answers = []
            while time.perf_counter() < until:
                answers += await self._streams(1)
                await asyncio.sleep(answers[-1].retry_after * self._rng.uniform(1, 1.2))
            return answers

        for clients in (32, 320, 32, 320):
            until = time.perf_counter() + 20
            answers = [
                one for many in await asyncio.gather(*(client(until) for _ in range(clients))) for one in many
            ]
            served = [one.times[-1] for one in answers if one.status == 200]
            refused, seconds = len(answers) - len(served), statistics.median(served)
            print(f"{clients} clients: {refused} refused, and a median answer of {seconds:.2f} s")

    async def _among_streams(self, name: str, event: Awaitable[Answer]) -> None:
        streams = asyncio.ensure_future(self._streams(8, max_tokens=500))
        await asyncio.sleep(1)
        answer = await event
        pause = max(b - a for one in await streams for a, b in pairwise(t for t in one.times if t > 0.8))
        print(f"With {name} ({answer.status}), a stream paused at most {1000 * pause:.0f} ms")

    async def _streams(self, count: int, **options: object) -> list[Answer]:
        bodies = (STANDARD | {"prompt": self._passage(200)} | options for _ in range(count))
        return await asyncio.gather(*(self._post("/generate", body) for body in bodies))

    def _passage(self, size: int) -> str:
        start = self._rng.randrange(len(self._text) - size)
        return self._text[start : start + size]

    async def _ids(self, count: int) -> list[int]:
        return json.loads((await self._post("/tokenize", {"prompt": self._passage(8 * count)})).body)[
            "tokens"
        ][:count]

    async def _post(self, path: str, body: dict) -> Answer:
        return await self._send(self._encode(path, body))

    def _encode(self, path: str, body: dict) -> bytes:
        data = json.dumps(body)
        head = [f"POST {path} HTTP/1.1", "Host: localhost", "Connection: close"]
        return "\r\n".join([*head, f"Content-Length: {len(data)}", "", data]).encode()

    async def _send(self, request: bytes) -> Answer:
        sent, times, parts = time.perf_counter(), [], []
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        while part := await reader.read(1 << 20):
            times.append(time.perf_counter() - sent)
            parts.append(part)
        writer.close()
        return Answer(
            int(head.split()[1]),
            sum(map(int, re.findall(rb"retry-after: (\d+)", head))),
            times,
            b"".join(parts),
        )


def main() -> None:
    names = [name for name in vars(Scenarios) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("port", type=int)
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 file to take prompts from")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    scenarios = Scenarios(args.port, args.text.read_text(encoding="utf-8-sig"))
    for name in args.only:
        asyncio.run(getattr(scenarios, name)())


if __name__ == "__main__":
    main()
