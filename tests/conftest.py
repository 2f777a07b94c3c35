import os

import pytest
import torch
from hypothesis import settings

from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# The workers share the cores, as do the processes that they start. Threads that wait for each other's would stall.
THREADS = max(1, torch.get_num_threads() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = str(THREADS)
    torch.set_num_threads(THREADS)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    torch.manual_seed(0)


@pytest.fixture
def vit():
    return tiny.vit()


@pytest.fixture(scope="session")
def prototypes():
    return tiny.prototypes(tiny.vit())


@pytest.fixture
def x():
    return tiny.images()


@pytest.fixture(scope="session")
def llava_name(tmp_path_factory):
    return tiny.save_llava(tmp_path_factory.mktemp("llava"))
