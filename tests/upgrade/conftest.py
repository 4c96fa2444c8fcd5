"""Fixtures for the tests that compare today's code with the last release."""

import ast

import pytest

from tests.support import declarations
from tests.support.release import python


@pytest.fixture(scope="session")
def declared(release):
    """The last release's command line, settings, routes and gRPC contract."""
    return ast.literal_eval(python(release, declarations.__file__))
