import json
import random

import pytest

from gateway.admission import decoding, values
from gateway.admission.decoding import mend_surrogates
from gateway.admission.values import PartLimit, Values, check_part, count_values
from gateway.errors import BodyTooLarge


def test_only_marks_outside_strings_count_wherever_a_slice_ends(monkeypatch):
    rng = random.Random(0)
    for _ in range(300):
        monkeypatch.setattr(values, "SLICE_BYTES", rng.randint(1, 9))
        rows = [
            ["[{," + "".join(rng.choices(['"', "\\", ",", "[", "é"], k=6))] for _ in range(rng.randint(2, 6))
        ]
        body = json.dumps(rows).encode()
        true = Values(len(rows) - 1, len(rows) + 1, body.count(b"[") + body.count(b"{"))
        assert count_values(body, true) == true
        with pytest.raises(BodyTooLarge, match=f"more than {true.commas - 1} JSON values"):
            count_values(body, true._replace(commas=true.commas - 1))
        with pytest.raises(BodyTooLarge, match="with those in its text"):
            count_values(body, true._replace(brackets=true.brackets - 1))


@pytest.mark.parametrize("is_counted", [False, True])
def test_a_part_counts_values_and_digits_outside_strings_only(is_counted):
    def check(part):
        check_part(part, "x", limit, count_values(part, values.CONVERSATION_LIMIT) if is_counted else None)

    limit = PartLimit(values=4, digits=5, harmless_bytes=0)
    check(b'[123, "4567,,[{", [45]]')
    with pytest.raises(BodyTooLarge, match=r"^x: more than 5 digits"):
        check(b"[123, 4.56]")
    with pytest.raises(BodyTooLarge, match=r"^x: more than 4 JSON values"):
        check(b"[1, [2], {}]")


def test_mending_replaces_exactly_the_lone_surrogates_and_moves_no_byte(monkeypatch):
    rng = random.Random(0)
    for _ in range(5000):
        monkeypatch.setattr(decoding, "MENDED_BYTES", rng.randint(1, 60))
        text = "".join(rng.choices(["\ud83e", "\udd14", "\\", "ud83e", "a"], k=rng.randrange(12)))
        body = json.dumps(text).encode()
        mended = mend_surrogates(body)
        assert len(mended) == len(body)
        assert json.loads(mended) == text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
