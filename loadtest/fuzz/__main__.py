"""Fuzz the parsers, one after another: `python -m loadtest.fuzz [TARGET ...]`. It needs the `fuzz` extra.

It exits with status 1 if an input breaks a promise, is slow, takes too much memory or crashes the process.
"""

import argparse
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from loadtest.fuzz.target import SHARES, load
from loadtest.v4_folder import CACHE


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(SHARES)}; default: all")
    parser.add_argument("--cpu-s", type=float, default=360, help="for all targets together")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=CACHE / "fuzz", help="for the corpus and findings")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="only give the targets this input")
    options = parser.parse_args()
    names, folder = options.targets or list(SHARES), options.folder
    if unknown := set(names) - set(SHARES):
        parser.error(f"no target is named {min(unknown)}; choose from {', '.join(SHARES)}")
    if options.replay:
        for name in names:
            load(name).check(options.replay.read_bytes())
        return
    if not find_spec("atheris"):
        sys.exit("atheris is missing; run pip install -e '.[fuzz]'")

    folder.mkdir(parents=True, exist_ok=True)
    print("| Target | Inputs | Slowest, ms | Findings |\n|---|---|---|---|", flush=True)
    failed = []
    for name in names:
        for earlier in folder.glob(f"{name}-*"):
            earlier.unlink()
        budget_s = options.cpu_s * SHARES[name] / sum(SHARES[each] for each in names)
        arguments = map(str, (name, folder, budget_s, options.seed))
        with (folder / f"{name}.log").open("wb") as log:
            if subprocess.call([sys.executable, "-m", "loadtest.fuzz.running", *arguments], stderr=log):
                failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}. The inputs, reports and logs are in {folder}")


if __name__ == "__main__":
    main()
