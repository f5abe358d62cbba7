"""The package as users install it."""

import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.running import server_process

pytestmark = pytest.mark.network
ROOT = Path(__file__).parents[1]
UV = [sys.executable, "-m", "uv", "--quiet"]


def test_the_wheel_serves_from_a_folder_of_the_users_own_modules(tmp_path):
    subprocess.run([*UV, "build", "--out-dir", tmp_path / "dist", ROOT], check=True)  # by way of the sdist
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    subprocess.run([*UV, "pip", "install", "--python", environment, "--no-deps", wheel], check=True)
    # Borrow the dependencies. They come last on the path, and their own .pth files are not read.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    for name in ("model", "app", "config"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    with server_process(command=[environment / "bin" / "gptserve"], cwd=tmp_path) as (_, client):
        assert client.post("/generate", json={"prompt": "ROMEO:"}).json()["model"] == "shakespeare"
        for file in (ROOT / "app" / "gptserve" / "api" / "playground").iterdir():
            assert client.get(f"/playground/{file.name}").content == file.read_bytes()


def test_the_pins_admit_a_cuda_12_build_of_torch(tmp_path):
    """The wheels are empty. Like the real ones, they use the same names as CUDA 13's packages do."""
    (pinned,) = [
        line for line in (ROOT / "constraints.txt").read_text().split() if line.startswith("torch==")
    ]
    libraries = ["cuda_toolkit==12.6.3", "cuda_bindings==12.9.4"]
    for pin, needs in [(f"{pinned}+cu126", libraries), *((library, []) for library in libraries)]:
        name, version = pin.split("==")
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        fields += [f"Requires-Dist: {need}" for need in needs]
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(fields))
    command = ["pip", "compile", "-", "--no-index", "--find-links", tmp_path, "--python-platform", "linux"]
    command += ["--constraints", ROOT / "constraints.txt"]
    result = subprocess.run([*UV[:-1], *command], input="torch", capture_output=True, text=True)
    assert "cuda-toolkit==12.6.3" in result.stdout, result.stderr


@pytest.mark.parametrize("platform", ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"])
def test_the_pinned_dependencies_have_wheels_for(platform, monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "14.0")  # the oldest that torch supports
    command = [
        "pip",
        "compile",
        "pyproject.toml",
        "--constraints",
        "constraints.txt",
        "--only-binary",
        ":all:",
    ]
    result = subprocess.run(
        [*UV[:-1], *command, "--python-platform", platform], cwd=ROOT, capture_output=True, text=True
    )
    assert "torch==" in result.stdout, result.stderr
    assert ("uvloop==" in result.stdout) == ("windows" not in platform)
