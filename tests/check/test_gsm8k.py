from decimal import Decimal

import pytest
from click import ClickException

from gateway.commands.check.gsm8k import Problem, read_problems, stated_answer, wilson_interval

LINE = '{"question": "How many?", "answer": "600 * 2 = <<600*2=1200>>1,200\\n#### 1,200"}'


@pytest.mark.parametrize("text", [LINE, f"\ufeff{LINE}\r\n", f"\n  \n{LINE}\n\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text):
    (path := tmp_path / "test.jsonl").write_bytes(text.encode())
    assert read_problems(path) == [Problem("How many?", Decimal(1200))]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n", "is empty"),
        (LINE.encode("utf-16"), "is not UTF-8"),
        (f"[{LINE}]".encode(), "line 1: expected"),
        (f'{LINE}\n\n{{"question": "?"}}'.encode(), "line 3: expected"),
        (b'{"question": "?", "answer": "42"}', "must end with ####"),
        (b'{"question": "?", "answer": "#### many"}', "must end with ####"),
    ],
)
def test_a_file_in_another_form_is_refused_with_the_cause(tmp_path, data, message):
    (path := tmp_path / "test.jsonl").write_bytes(data)
    with pytest.raises(ClickException, match=message):
        read_problems(path)


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("3 + 4 = 7.\nAnswer: 7", "7"),
        ("**Answer:** $1,200.00, over 2 days", "1200"),
        ("ANSWER: -$5", "-5"),
        ("Answer: 3. No, wait. Answer: 4.", "4"),
        (r"So it is \boxed{18}.", "18"),
        (r"Answer: $1{,}200$", "1200"),
        ("That leaves 5-3", "3"),
        ("It is 12. Answer: see above", "12"),
        ("I do not know.", None),
    ],
)
def test_the_stated_answer_is_found(reply, number):
    assert stated_answer(reply) == (number and Decimal(number))


@pytest.mark.parametrize(
    ("right", "total", "interval"), [(50, 100, (0.4038, 0.5962)), (0, 10, (0, 0.2775)), (10, 10, (0.7225, 1))]
)
def test_the_interval_is_wilsons(right, total, interval):
    assert wilson_interval(right, total) == pytest.approx(interval, abs=1e-4)
