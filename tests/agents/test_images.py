"""The real agents look at a screenshot with their own tools."""

import pytest

from gateway.conversation.images import TEXT_ONLY
from loadtest.servers import serve
from loadtest.v4_folder import v4_folder
from tests.agents.rig import DONE, KEY, engine_flags, requests
from tests.images.files import IMAGE, plain

TOOLS = {"claude": ("Read", "file_path"), "codex": ("view_image", "path"), "opencode": ("read", "filePath")}


def looks_at(agent, path):
    tool, parameter = TOOLS[agent.name]
    return (
        f'I need to see it.</think>\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="{tool}">\n'
        f'<｜DSML｜ parameter name="{parameter}" string="true">{path}</｜DSML｜ parameter>\n'
        "</｜DSML｜ invoke>\n</｜DSML｜ calls>"
    )


@pytest.mark.parametrize("kind", ["v41-vision", "v41"])
def test_a_screenshot_reaches_a_model_that_reads_images_and_stops_no_other(agent, workspace, kind):
    files = [workspace.work / name for name in ("home.png", "cart.png")]
    for color, file in enumerate(files):
        file.write_bytes(plain((1280, 720), color))
    flags = engine_flags(workspace, [*(looks_at(agent, file) for file in files), DONE])
    with serve("--model", v4_folder(kind), "--api-key", KEY, "--request-log", "prompts", *flags) as server:
        workspace.connect(server.url, KEY)
        assert workspace.run("Look at the screenshots.") == 0
        turns = requests(server)

    assert "The work is done." in workspace.output()
    assert not any("divergence" in turn for turn in turns)
    if kind == "v41-vision":
        assert [turn.get("images") for turn in turns] == [None, {"shown": 1}, {"shown": 2}]
        assert turns[2]["prompt"].count(IMAGE) == 2
        assert turns[2]["prompt_tokens"] - turns[1]["prompt_tokens"] > 578
    elif agent.name == "opencode":  # its settings say so, and it sends none
        assert "images" not in turns[2]
    else:
        assert turns[2]["images"] == {"text_only": 2}
        assert turns[2]["prompt"].count(TEXT_ONLY.placeholder) == 2
