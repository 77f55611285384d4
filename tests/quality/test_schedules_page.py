"""What docs/schedules.md shows and promises."""

import json
import re
from pathlib import Path

from golden_models import model_path

import pymoe
from pymoe.schedules.schedule import Schedule

PAGE = Path(__file__).parents[2] / "docs" / "schedules.md"
VERSION_1 = {
    "version": 1,
    "expert_layers": [3, 2, 1, 2],
    "expert_rescale": True,
    "expert_floor": [0.2, 0, 0, 0],
    "expert_size": [[[0.5, -0.25]] * 8, [], [], []],
    "spared_tokens": 1,
    "expert_gain": [1, 1.5, 1, 1],
    "expert_ban": [[], [], [4], []],
    "expert_force": [[], [], [], [7, 0]],
    "model": {"name": "any", "architecture": "granitemoe", "block_count": 4, "expert_count": 8},
}


def test_the_examples_run_as_written(capsys):
    names = {"path": model_path("granitemoe")}
    for example in re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S):
        exec(example, names)
    assert capsys.readouterr().out.startswith("[1, 1, 3, 3]\n") and names["schedule"].floors == {1: 0.2, 2: 0.3}


def test_every_field_of_a_version_1_file_is_read_and_described(tmp_path):
    (tmp_path / "v1.json").write_text(json.dumps(VERSION_1))
    wanted = Schedule([3, 2, 1, 2], True, {0: 0.2}, {1: 1.5}, {2: [4]}, {3: [7, 0]}, {0: [[0.5, -0.25]] * 8}, 1)
    assert pymoe.load(model_path("granitemoe"), tmp_path / "v1.json").schedule == wanted
    assert all(f"`{field}`" in PAGE.read_text("utf-8") for field in VERSION_1)
