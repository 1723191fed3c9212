"""Installed the ways that users install it, and run away from the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.live, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_outside_the_checkout(source, tmp_path):
    def run(*command, status=0):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    if source == "wheel":
        run(*UV, "build", "--wheel", "--out-dir", tmp_path, ROOT)
    run(*UV, "venv", "--python", sys.executable, "env")
    run(
        *UV,
        "pip",
        "install",
        "--python",
        "env",
        *([f"git+file://{ROOT}"] if source == "git" else tmp_path.glob("*.whl")),
    )
    assert "nothing was repeated" in run("env/bin/turnwheel", "demo")
    assert "pip install 'turnwheel[local] @ " in run("env/bin/turnwheel", "-p", "Hi.", "--model", "local", status=2)
    assert list(tmp_path.glob("env/lib/*/site-packages/turnwheel/py.typed"))
