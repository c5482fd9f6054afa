"""The three real agents, run headless in an empty home with the settings that `forebay connect` prints."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Agent:
    name: str
    settings_file: str  # within its home
    shell_tool: tuple[str, str]  # its name, and the parameter that holds the command
    arguments: tuple[str, ...]  # these and `variables` only grant the tool, and silence updates and telemetry
    variables: dict[str, str]
    resume: tuple[str, ...]  # the arguments that add a user's turn to the last conversation


CLAUDE = Agent(
    "claude",
    ".profile",
    ("Bash", "command"),
    ("--allowedTools=Bash", "--permission-mode=acceptEdits", "--print"),
    {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"},
    ("--continue",),
)
CODEX = Agent(
    "codex",
    ".codex/config.toml",
    ("exec_command", "cmd"),
    (
        *("exec", "--skip-git-repo-check", "--sandbox=workspace-write"),
        *("-c", "check_for_update_on_startup=false"),
        *("-c", "analytics.enabled=false"),
        *("-c", "features.plugins=false"),
    ),
    {},
    ("resume", "--last"),
)
OPENCODE = Agent(
    "opencode",
    ".config/opencode/opencode.json",
    ("bash", "command"),
    # Its request for a title would race with the first turn for a scripted reply.
    ("run", "--title=Test"),
    {"OPENCODE_DISABLE_AUTOUPDATE": "1", "OPENCODE_DISABLE_MODELS_FETCH": "1", "npm_config_offline": "true"},
    ("--continue",),
)


def require_only_loopback():
    """An agent runs the commands that it is sent without asking, and would call its vendor if it could."""
    if others := [name for name, link in psutil.net_if_stats().items() if link.isup and name != "lo"]:
        raise RuntimeError(f"refusing to run an agent while {others[0]} is up; use scripts/test-agents")


class Workspace:
    """One agent's home and working folder."""

    def __init__(self, agent, folder):
        self.agent = agent
        self.home, self.work, self._output = folder / "home", folder / "work", folder / "output"
        self.settings = self.home / agent.settings_file
        for each in (self.settings.parent, self.home / "tmp", self.work):
            each.mkdir(parents=True, exist_ok=True)
        (self.home / ".profile").touch()

    def connect(self, url, key):
        command = [
            sys.executable,
            "-m",
            "gateway",
            "connect",
            self.agent.name,
            "--url",
            url,
            "--api-key",
            key,
        ]
        self.settings.write_bytes(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    def shorten_idle_limit(self, ms):
        """Have the agent give up on a silent stream after this long, in place of five minutes or more."""
        text = self.settings.read_text()
        if self.agent is CLAUDE:
            text += f"export CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS={ms}\n"
        elif self.agent is CODEX:
            text += f"model_providers.forebay.stream_idle_timeout_ms = {ms}\n"
        else:
            text = text.replace('"options": {', f'"options": {{"chunkTimeout": {ms},')
        self.settings.write_text(text)

    def output(self):
        return self._output.read_text(errors="replace")

    @contextmanager
    def start(self, prompt, *arguments):
        require_only_loopback()
        program = Path(os.environ["AGENTS_BIN"]) / self.agent.name
        environment = {
            "HOME": str(self.home),
            "TMPDIR": str(self.home / "tmp"),
            "PATH": f"{Path(shutil.which('node')).parent}:/usr/bin:/bin",
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
        }
        with self._output.open("wb") as output:
            process = subprocess.Popen(
                [
                    "sh",
                    "-c",
                    '. ~/.profile && exec "$@"',
                    "-",
                    program,
                    *self.agent.arguments,
                    *arguments,
                    prompt,
                ],
                cwd=self.work,
                env=environment | self.agent.variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(self.output()[-3000:])  # pytest shows it if the test fails

    def run(self, prompt, *arguments):
        with self.start(prompt, *arguments) as process:
            return process.wait()
