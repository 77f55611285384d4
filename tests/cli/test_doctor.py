"""`pymoe doctor`. Its speeds are measured, so only their order is judged."""

from command_line import error_line, json_output, output

import pymoe.ops


def test_it_describes_the_machine_and_what_fits(monkeypatch):
    monkeypatch.setattr("pymoe.system.available_memory", lambda *_: 1 << 30)
    monkeypatch.setattr("pymoe.benchmark.forecast._PROBE_BYTES", 1 << 20)
    monkeypatch.setenv("PYMOE_API_KEY", "hush")
    facts = json_output("doctor", "-t", 1)
    assert (facts["kernels"], facts["threads"], facts["version"]) == (pymoe.ops.isa(), 1, pymoe.__version__)
    small, *others = facts["models"]
    assert small["fits"] and not any(each["fits"] for each in others)
    assert all(small["tokens_per_second"] > each["tokens_per_second"] > 0 for each in others)
    report = output("doctor")
    assert facts["cpu"] in report and "Granite" in report and "hush" not in report
    assert "threads" in error_line("doctor", "-t", 0)
