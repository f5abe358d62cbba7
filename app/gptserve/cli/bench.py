"""`gptserve bench`."""

import json
from contextlib import closing
from typing import Annotated

import typer

from gptserve.backends.settings import RunnerSettings
from gptserve.cli.flags import MODEL_HELP, flags
from gptserve_model.importing.settings import ImportSettings

HEADER = "Clients  Tokens/s  First token  Per token  Of memory  Of arithmetic"
FOOTER = """The shares are what plain decoding would need of each limit for this speed. Speculation, and a
model that fits in cache, can take memory's past 100%. HTTP is not included."""


@flags("importing", ImportSettings)
@flags("settings", RunnerSettings)
def run(
    model: Annotated[str | None, typer.Argument(help=MODEL_HELP)] = None,
    clients: Annotated[
        list[int] | None, typer.Option(min=1, max=4096, help="Give it once for each row. [default: 1, 8, 32]")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, max=600, help="How long each row sends requests.")] = 3.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    *,
    settings: RunnerSettings,
    importing: ImportSettings,
) -> None:
    """Measure this machine's speed with a model, and how near that is to the machine's limits."""
    from gptserve.bench import Bench
    from gptserve.hosting.startup import start_engine

    with closing(start_engine(model, importing, settings, max_queue=None)) as engine:
        ceilings = engine.runner.measure_ceilings()
        bench = Bench(engine, ceilings)
        rows = (bench.measure(count, seconds) for count in clients or (1, 8, 32))
        if as_json:
            load = {"prompt_tokens": bench.prompt_tokens, "new_tokens": bench.new_tokens}
            print(json.dumps({**ceilings._asdict(), **load, "rows": list(map(vars, rows))}))
            return
        print(
            f"Limits: {ceilings.bytes_per_second / 1e9:.0f} GB/s from memory, and "
            f"{ceilings.operations_per_second / 1e9:.0f} Gop/s in {engine.runner.dtype}.\n"
            f"Load: {bench.prompt_tokens} tokens in, {bench.new_tokens} out, temperature 0.8, top-k 40.\n"
            f"\n{HEADER}"
        )
        for row in rows:
            memory, arithmetic = (
                "unknown" if share is None else f"{share:.0%}"
                for share in (row.memory_share, row.arithmetic_share)
            )
            print(
                f"{row.clients:7} {row.tokens_per_second:9,.0f} {row.first_token_ms:9.1f} ms "
                f"{row.per_token_ms:7.2f} ms {memory:>10} {arithmetic:>14}",
                flush=True,
            )
        print(f"\n{FOOTER}")
