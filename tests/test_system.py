from pymoe import system


def test_threads_are_one_for_each_performance_core(tmp_path, monkeypatch):
    for cpu, siblings in enumerate(["0-1", "0-1", "2-3", "2-3", "4", "5"]):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(siblings)
    (folder := tmp_path / "sys/devices/cpu_atom").mkdir()
    (folder / "cpus").write_text("4-5\n")
    monkeypatch.setattr(system, "_mac_number", lambda name: 0)
    for usable, threads in (range(6), 2), ((0, 1, 4), 1), ((4, 5), 2):
        monkeypatch.setattr(system, "usable_cpus", lambda usable=usable: set(usable))
        assert system.default_threads(tmp_path) == threads
