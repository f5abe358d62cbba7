"""Metrics and logs."""

import json
import logging
import os
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gptserve.api import logs
from tests.clients import ENDLESS, MODEL, is_idle, post_raw
from tests.running import server_process, serving, wait_until


def scrape(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (
            sample.name.removeprefix("gptserve_"),
            *(v for k, v in sample.labels.items() if k != "model"),
        ): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_add_up_to_what_clients_saw(always_guess):
    with serving(MODEL, max_batch=1) as client:
        body = {"prompt": "a" * 70, "max_tokens": 20, "seed": 0}
        usages = [client.post("/generate", json=body).json()["usage"] for _ in range(3)]
        client.post("/generate", json={})
        client.get("/a-secret")
        seen = scrape(client)
        with post_raw(client, ENDLESS), post_raw(client, ENDLESS):
            wait_until(lambda: client.engine.waiting == 1 and client.engine.scheduler.running)
            busy = scrape(client)
    assert (seen["prompt_tokens_total",], seen["generated_tokens_total",]) == (210, 60)
    assert seen["prefix_cache_hit_tokens_total",] == sum(usage["cached_tokens"] for usage in usages) == 128
    assert (seen["time_to_first_token_seconds_count",], seen["time_between_tokens_seconds_count",]) == (3, 57)
    assert seen["batch_size_bucket", "1.0"] + seen["draft_tokens_accepted_total",] == 60
    assert 0 < seen["draft_tokens_accepted_total",] <= seen["draft_tokens_total",]
    assert seen["kv_blocks_used",] == 0 < seen["kv_blocks_cached",] < seen["kv_blocks",]
    counted = {key[1:]: value for key, value in seen.items() if key[0] == "http_requests_total"}
    assert counted == {("/generate", "200"): 3, ("/generate", "400"): 1, ("other", "404"): 1}
    assert (busy["requests_running",], busy["requests_waiting",]) == (1, 1)


def test_each_request_has_one_line_with_its_id_and_none_of_its_text(caplog):
    caplog.set_level(logging.INFO, "gptserve")
    with serving(MODEL) as client:
        first = client.get("/generate?prompt=secret&max_tokens=4", headers={"X-Request-ID": "from-a-proxy"})
        second = client.post("/generate", json={"secret": 1}, headers={"X-Request-ID": 'a "secret" id=1'})
        client.get("/v1/models/secret")
        client.get("/health")
        with post_raw(client, ENDLESS):
            wait_until(lambda: client.engine.scheduler.running)
        wait_until(lambda: is_idle(client))
    lines = [logs.TextFormatter().format(r) for r in caplog.records if r.name == "gptserve.api.access"]
    assert first.headers["x-request-id"] == "from-a-proxy"
    assert " id=from-a-proxy method=GET route=/generate status=200 ms=" in lines[0]
    assert lines[0].endswith(" model=random prompt_tokens=6 completion_tokens=4 outcome=done")
    assert f" id={second.headers['x-request-id']} method=POST route=/generate status=400 " in lines[1]
    assert " status=499 " in lines[3] and lines[3].endswith("outcome=cancelled")
    assert len(lines) == 4
    assert "secret" not in "".join(lines)


def test_a_models_name_cannot_break_a_line():
    record = logging.makeLogRecord({"fields": {"model": "a\nb c=\x1b"}})
    assert logs.TextFormatter().format(record).endswith(' model="a\\nb c=\\u001b"')


@pytest.mark.skipif(os.name != "posix", reason="sends SIGTERM")
def test_a_process_logs_json_and_serves_on_while_nobody_reads_its_log():
    settings = {
        "GPTSERVE_LOG_FORMAT": "json",
        "GPTSERVE_API_KEY": "secret-key",
        "GPTSERVE_SPECULATION": "false",
    }
    with server_process(env=os.environ | settings) as (process, client):
        assert (
            client.get("/generate?prompt=secret", headers={"Authorization": "Bearer secret"}).status_code
            == 401
        )
        client.headers["Authorization"] = "Bearer secret-key"
        ids = [
            client.get("/v1/models").headers["x-request-id"] for _ in range(1000)
        ]  # more than a pipe holds
        process.send_signal(signal.SIGTERM)
        log = client.startup_log + process.communicate(timeout=60)[1]
    lines = [json.loads(line) for line in log.splitlines()]
    assert [line["id"] for line in lines if line.get("status") == 200] == ids
    assert "secret" not in log
    assert process.returncode == 0


def test_a_log_that_is_not_read_drops_lines_and_says_so(monkeypatch):
    monkeypatch.setattr(logs, "MAX_WAITING", 10)
    reading, writing = os.pipe()
    handler = logs.BackgroundHandler(writing)
    for _ in range(1000):
        handler.emit(logging.makeLogRecord({"msg": "x" * 100_000}))
    with open(reading) as pipe:  # noqa: PTH123
        while (line := pipe.readline()).startswith(("x", "more")):
            handler.emit(logging.makeLogRecord({"msg": "more"}))
    handler.finish()
    os.close(writing)
    assert "lines were dropped" in line
