import importlib

import pytest


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return importlib.import_module(f"tests.devices.{request.param}")


@pytest.fixture
def simulated():
    return importlib.import_module("tests.devices.simulated")
