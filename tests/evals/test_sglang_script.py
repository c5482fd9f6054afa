"""SGLang's few-shot GSM8K script runs unchanged. It needs zero new tokens, to cache its examples."""

import os
import re
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from loadtest import real_engines


@pytest.mark.skipif(not real_engines.python("sglang").exists(), reason="SGLang is not installed")
def test_few_shot_gsm8k(small, questions, tmp_path):
    [site] = Path(os.environ["LM_EVAL"]).parent.parent.glob("lib/*/site-packages")
    # The script imports `datasets`, which our install of SGLang leaves out and lm-eval's has.
    run = (
        f"import runpy, sys; sys.path.append({str(site)!r}); "
        "runpy.run_module('sglang.test.few_shot_gsm8k', run_name='__main__')"
    )
    command = [real_engines.python("sglang"), "-c", run, "--data-path", questions]
    command += ["--port", str(urlsplit(small.url).port), "--num-shots", "3", "--max-new-tokens", "32"]
    logged = len(small.log())
    printed = subprocess.check_output(
        command, cwd=tmp_path, env=real_engines.environment("sglang"), text=True
    )
    print(printed)
    # The first three questions are also the examples, which the model can copy.
    assert float(re.search(r"Accuracy: (\S+)", printed)[1]) > 0
    assert len(re.findall(r'"route":"/generate".*"cached_tokens"', small.log()[logged:])) == 6
