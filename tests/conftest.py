import os
from pathlib import Path

import pytest
from hypothesis import settings
from serving import Server
from storage import bucket, storage  # noqa: F401
from threadpoolctl import threadpool_limits

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _one_blas_thread():
    """The oracles' BLAS threads would spin against the other test processes.

    It also hides what we do to the host's limit, so tests/runtime checks that in processes of its own.
    """
    with threadpool_limits(1, "blas"):
        yield


@pytest.fixture
def reference():
    """The folder of public reference files, which are not part of the project."""
    folder = os.environ.get("STREAMBLR_REFERENCE_DATA")
    if not folder:
        pytest.skip("STREAMBLR_REFERENCE_DATA does not name the folder of reference files")
    return Path(folder)


@pytest.fixture(scope="module")
def serve():
    started = []

    def start(*arguments, **options):
        started.append(Server(*arguments, **options))
        return started[-1]

    yield start
    for server in started:
        with server.process:
            server.process.kill()
