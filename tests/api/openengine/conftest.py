"""A gRPC client of the shared server."""

import pytest

from tests.support.fleet import Fleet


@pytest.fixture(scope="module")
def fleet(server):
    with Fleet(server) as client:
        yield client
