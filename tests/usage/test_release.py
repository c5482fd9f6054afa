"""Live requests beside a scheduler of the first release, which cannot say who is queued."""

from loadtest.servers import scheduler, wait_until
from tests.operations.support import last_event, model, post, stream
from tests.usage.team import live, team_gateway


def test_a_released_scheduler_leaves_states_vague_and_stops_still_work(released_tree, tmp_path):
    engine = ["--model", model(), "--engine", "sim", "--sim-token-ms", 20, "--max-running-requests", 1]
    with (
        scheduler(*engine, root=released_tree) as released,
        team_gateway(tmp_path, "--scheduler", released.address) as server,
        stream(server, key="ann"),
        stream(server, 2, key="bob") as queued,
    ):
        wait_until(lambda: [each["state"] for each in live(server)] == ["generating", "waiting"])
        assert post(server, {"key": "ann"}, "boss", "/abort_request").json() == {"aborted": 1}
        assert last_event(queued)["choices"][0]["finish_reason"] == "length"
