import pytest


@pytest.fixture
def database(any_database):
    """Here, every test of a store runs on SQLite and on PostgreSQL."""
    return any_database
