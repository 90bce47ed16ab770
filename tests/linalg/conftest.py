from unittest.mock import Mock

import numpy as np
import pytest


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def spy(monkeypatch):
    """Records the calls of a module's function, so that a test knows which side of a threshold it is on."""

    def spy(module, name):
        monkeypatch.setattr(module, name, calls := Mock(wraps=getattr(module, name)))
        return calls

    return spy
