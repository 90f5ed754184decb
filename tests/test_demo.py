import subprocess
import sys

from toolturn.testing import FakeAPI, call


def demo(folder, *args, **env):
    env = {"HOME": str(folder), "TMPDIR": str(folder), "PYTHONUTF8": "1", "PYTHONWARNINGS": "error", **env}
    command = [sys.executable, "-m", "toolturn", "demo", *args]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, encoding="utf-8")


def test_the_demo_shows_a_corrected_error_a_chain_and_parallel_calls(tmp_path):
    with FakeAPI([]) as unused:  # A key in the environment does not make it call a real model.
        ran = demo(tmp_path, ANTHROPIC_API_KEY="dummy", ANTHROPIC_BASE_URL=unused.url)
    assert ran.returncode == 0, ran.stderr
    assert "scripted" in ran.stderr.splitlines()[0]
    calls = [line.partition("(")[0] for line in ran.stderr.splitlines() if line.startswith(("✓", "✗"))]
    assert calls == ["✗ daily_sales", "✓ daily_sales", "✓ stock", "✓ stock", "✓ stock"]
    assert "done · 4 requests" in ran.stderr
    assert "The mug will run out in 4 days" in ran.stdout  # 12 in stock, 90 sold in 30 days.
    assert "tray" not in ran.stdout
    assert list(tmp_path.iterdir()) == []


def test_the_demo_goes_to_the_model_that_is_named(tmp_path):
    with FakeAPI([call("stock", sku="TRY"), "Nine trays."]) as api:
        ran = demo(tmp_path, "--model", "local", "--base-url", api.url, ANTHROPIC_API_KEY="dummy-secret")
    assert (ran.returncode, ran.stdout) == (0, "Nine trays.\n")
    assert "scripted" not in ran.stderr
    assert api.requests[0]["model"] == "local"
    assert "tray" in str(api.requests[1]["messages"][-1])
    assert "dummy-secret" not in str(api.headers)
