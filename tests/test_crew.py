"""The executor that outlives the main thread."""

import gc
import threading

import pytest

from pymoe.crew import Crew


@pytest.mark.parametrize("count", [0, 1, 3])
def test_results_and_errors_come_back_in_order(count):
    with Crew(count, "tested") as crew:
        assert list(crew.map(divmod, range(20), [3] * 20)) == [divmod(n, 3) for n in range(20)]
        with pytest.raises(ZeroDivisionError):
            list(crew.map(divmod, range(3), [1, 0, 1]))
        assert sum(thread.name == "tested" for thread in threading.enumerate()) == count
    assert not any(thread.name == "tested" for thread in threading.enumerate())


def test_threads_end_with_their_crew():
    thread = Crew(1).submit(threading.current_thread).result()
    gc.collect()
    thread.join(20)
    assert thread is not threading.current_thread() and not thread.is_alive()
