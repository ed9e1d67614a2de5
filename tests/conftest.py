import matplotlib
import matplotlib.pyplot as plt
import pytest
from hypothesis import HealthCheck, settings

matplotlib.use("Agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
# python -m pytest --hypothesis-profile long
settings.register_profile(
    "long", settings.get_profile("seeded"), derandomize=False, max_examples=600
)
settings.load_profile("seeded")


@pytest.fixture
def seeds(request):
    return range(200 if request.config.getoption("hypothesis_profile") == "long" else 2)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")
