import pyro
import pytest
import torch

import pyroflow as pf


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    doctest_namespace.update(pf=pf, pyro=pyro, torch=torch)
    torch.manual_seed(0)
    yield
    pyro.clear_param_store()
