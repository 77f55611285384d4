"""Codex and Claude Code, from their makers' packages, set up as docs/agents.md says.

Each gets an empty home folder and none of this process's environment. Updates and telemetry are off, and the server
under test is also its proxy, so it can reach nothing else.
"""

import json
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

MANUAL = (Path(__file__).parents[2] / "docs" / "agents.md").read_text("utf-8")
KEY = "none"
QUIET_CODEX = """check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false
"""
QUIET_CLAUDE = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER", "DISABLE_TELEMETRY")


class Agent:
    """It works in `folder`, and is told that the context holds `ctx_size` tokens."""

    def __init__(self, root, url, ctx_size):
        self.home, self.folder, self.url, self.ctx_size = root / "home", root / "work", url, ctx_size
        for folder in self.home, self.folder, root / "tmp":
            folder.mkdir()
        self.environment = {"HOME": str(self.home), "TMPDIR": str(root / "tmp"), "PATH": "/usr/bin:/bin"}
        self.environment |= {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1"}

    def recipe(self, language):
        text = re.search(f"```{language}\n(.*?)```", MANUAL, re.DOTALL)[1]
        return text.replace("http://127.0.0.1:8080", self.url).replace("65536", str(self.ctx_size))

    def run(self, *arguments):
        """What it printed, and if it failed, its errors too."""
        if not (package := find_spec(self.package)):
            pytest.skip(f"{self.package} is not installed; it comes with the extra `agents`")
        command = [Path(package.origin).parent / self.program, *arguments]
        done = subprocess.run(
            command, cwd=self.folder, env=self.environment, input="", capture_output=True, text=True, timeout=900
        )
        return done.stdout + done.stderr * bool(done.returncode)


class Codex(Agent):
    package, program, names_model = "codex_cli_bin", "bin/codex", True

    def ask(self, question):
        recipe = self.recipe("toml") if self.names_model else self.recipe("toml").replace('model = "local"', "")
        (self.home / ".codex").mkdir(exist_ok=True)
        (self.home / ".codex" / "config.toml").write_text(QUIET_CODEX + recipe)
        self.environment["PYMOE_API_KEY"] = KEY
        return self.run("exec", "--skip-git-repo-check", question)

    def reading(self, path):
        return "exec_command", {"cmd": f"cat {path.name}", "login": False}

    def steps(self):
        commands = ["cat notes.txt", "ls", "wc notes.txt", "echo done"]
        calls = [("exec_command", {"cmd": command, "login": False}) for command in commands]
        return [*calls[:2], ("view_image", {"path": str(self.folder / "chart.png")}), *calls[2:]]


class UnnamedCodex(Codex):
    """With no model named, it sends its tools as an item, and takes calls as JavaScript."""

    names_model = False

    def steps(self):
        def script(name, arguments):
            return f"{'image' if name == 'view_image' else 'text'}(await tools.{name}({json.dumps(arguments)}))"

        return [("functions__exec", {"input": script(*step)}) for step in super().steps()]


class ClaudeCode(Agent):
    package, program = "claude_agent_sdk", "_bundled/claude"

    def ask(self, question):
        self.environment |= dict(re.findall(r"export (\w+)=(\S+)", self.recipe("sh")))
        self.environment |= dict.fromkeys(QUIET_CLAUDE, "1")
        return self.run("-p", question)

    def reading(self, path):
        return "Read", {"file_path": str(path)}

    def steps(self):
        return [
            ("Read", {"file_path": str(self.folder / "notes.txt")}),
            ("ToolSearch", {"query": "select:CronList", "max_results": 1}),
            ("Read", {"file_path": str(self.folder / "chart.png")}),
            ("CronList", {}),
            ("Bash", {"command": "ls"}),
        ]
