"""The Ray Serve deployment."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from gptserve_model.errors import GptserveError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]

# Ray asks cloud metadata addresses where it is, even with usage statistics off, and leaves processes
# behind if it is killed. So it gets a network with only loopback in it, and processes that end together.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def test_replicas_agree_stream_cancel_survive_a_kill_and_scale():
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs Linux namespaces")
    with tempfile.TemporaryDirectory() as home:  # Its path is short, since Ray keeps sockets in it.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # With this, Ray does not ask at all.
        environment = os.environ | {
            "HOME": home,
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # This makes 127.0.0.1 the node's address.
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # On a busy machine, Ray's 5 s are too few.
            "GPTSERVE_API_KEY": "open-sesame",
        }
        result = subprocess.run(
            [*ISOLATED, sys.executable, "-m", "tests.support.ray_cluster", home],
            cwd=Path(__file__).parents[1],
            env=environment,
            capture_output=True,
            text=True,
            timeout=400,
        )
    log = result.stdout + result.stderr
    assert result.returncode == 0, log[-6000:]
    assert "route=/generate status=200" in log
    assert "ROMEO" not in log and "open-sesame" not in log


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"max_bach": "2"}, "max_bach: unknown"),
        ({"threads": "0"}, "threads"),
        ({"port": "1"}, "http_options"),
    ],
)
def test_a_bad_argument_is_named(arguments, words):
    from gptserve.ray_serve import build

    with pytest.raises(GptserveError, match=words):
        build(arguments)
