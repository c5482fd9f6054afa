"""Accuracy on word problems in GSM8K's form, which shows damage that a single question would not."""

import math
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import msgspec
from click import ClickException
from tqdm import tqdm

from gateway.commands.check.deployment import Deployment, Reply, user
from gateway.commands.check.results import Finding

INSTRUCTION = "Solve this step by step, and end with a line of the form `Answer: NUMBER`."
MAX_CONCURRENT = 64
MIN_REPLY_TOKENS = 512
Z_95 = 1.96

# A minus sign counts only where it does not follow a number or a word, as it does in "5-3".
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?", re.ASCII)
_SHAPE = '{"question": "...", "answer": "... #### 42"}'


class _Line(msgspec.Struct):
    question: str
    answer: str


class Problem(NamedTuple):
    question: str
    answer: Decimal


def read_problems(path: Path) -> list[Problem]:
    try:
        lines = path.expanduser().read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise ClickException(f"--gsm8k: cannot read {path} ({error.strerror})") from None
    except UnicodeDecodeError:
        raise ClickException(f"--gsm8k: {path} is not UTF-8 text; give it JSON lines of {_SHAPE}") from None
    problems = []
    for number, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            line = msgspec.json.decode(text, type=_Line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ClickException(f"--gsm8k: {path}, line {number}: expected {_SHAPE}; {error}") from None
        _, mark, last = line.answer.rpartition("####")
        if not mark or not (numbers := _numbers(last)):
            raise ClickException(
                f"--gsm8k: {path}, line {number}: the answer must end with #### and a number"
            )
        problems.append(Problem(line.question, numbers[0]))
    if not problems:
        raise ClickException(f"--gsm8k: {path} is empty; write one {_SHAPE} on each line")
    return problems


def stated_answer(text: str) -> Decimal | None:
    """The first number after the last "Answer:", or else the last number."""
    _, mark, last = text.lower().replace("*", "").rpartition("answer:")
    numbers = (_numbers(last)[:1] if mark else []) or _numbers(text)
    return numbers[-1] if numbers else None


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """95%. Unlike the usual normal one, it has a width when all or none are right."""
    centre = (right + Z_95**2 / 2) / (total + Z_95**2)
    half = Z_95 * math.sqrt(right * (total - right) / total + Z_95**2 / 4) / (total + Z_95**2)
    return max(0.0, centre - half), min(1.0, centre + half)


def accuracy(problems: Sequence[Problem], deployment: Deployment) -> Finding:
    max_tokens = max(2 * deployment.reply_tokens, MIN_REPLY_TOKENS)

    def ask(problem: Problem) -> Reply:
        return deployment.chat([user(f"{problem.question}\n\n{INSTRUCTION}")], max_tokens=max_tokens)

    # Half of the slots at most, so that the deployment's users still find some.
    slots = sum(each.max_running_requests for each in deployment.info.schedulers)
    pool = ThreadPoolExecutor(max(1, min(slots // 2, MAX_CONCURRENT)))
    try:
        replies = list(tqdm(pool.map(ask, problems), "GSM8K", len(problems), leave=False, mininterval=1))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)

    total, cut_off = len(problems), sum(reply.finish == "length" for reply in replies)
    right = sum(
        reply.finish != "length" and stated_answer(reply.text) == problem.answer
        for problem, reply in zip(problems, replies, strict=True)
    )
    share, (low, high) = right / total, wilson_interval(right, total)
    margin = max(share - low, high - share)
    found = f"{share:.1%} ± {margin:.1%}: {right:,} of {total:,} right; 95% interval {low:.1%} to {high:.1%}"
    if cut_off:
        found += f"; {cut_off:,} reached the token limit and count as wrong"
    figures = {"accuracy": share, "margin": margin, "low": low, "high": high}
    return Finding(
        found, figures | {"right": right, "questions": total, "cut_off": cut_off}, has_target=False
    )


def _numbers(text: str) -> list[Decimal]:
    plain = text.replace("$", "").replace("{,}", ",")  # LaTeX's comma between thousands
    return [Decimal(each.replace(",", "")) for each in _NUMBER.findall(plain)]
