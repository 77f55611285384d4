import pytest
from hypothesis import HealthCheck, settings

from pymoe.kernels._kernels import supported

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(params=supported())
def isa(request, monkeypatch):
    """Runs the test once for each instruction set that the CPU has."""
    monkeypatch.setenv("PYMOE_ISA", request.param)
    return request.param
