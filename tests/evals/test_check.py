"""`forebay check` passes a model that calls tools, and fails one whose template never shows them."""

import subprocess
import sys

from loadtest.servers import ROOT, serve


def check(server, *flags):
    command = [sys.executable, "-m", "gateway", "check", "--url", server.url]
    result = subprocess.run([*command, *flags], cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(result.stdout)
    return result.returncode, result.stdout.splitlines()


def test_a_model_without_tools_fails_the_tool_loops(small, questions, tmp_path):
    (two := tmp_path / "two.jsonl").write_text("\n".join(questions.read_text().splitlines()[:2]))
    status, lines = check(small, "--long-prompt-tokens", "600", "--gsm8k", two)
    assert status == 1
    assert ["FAILED" in line for line in lines if line.startswith("Tool loop")] == [True] * 3
    assert any(line.startswith("GSM8K") and "of 2 right" in line for line in lines)


def test_the_readmes_model_passes():
    model = [
        "--model",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "--chat-template",
        ROOT / "config/hermes.jinja",
    ]
    with serve(*model, "--cache-tokens", 8192, env={"OMP_NUM_THREADS": "1"}) as server:
        status, lines = check(server)
    assert (status, lines[-1]) == (0, "9 passed, 0 failed, 3 skipped.")
