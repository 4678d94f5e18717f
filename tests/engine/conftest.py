import pytest

from dstack.engine.local import process


@pytest.fixture
def gate(tmp_path):
    """The folder of gated jobs. Whatever happens, they end, so that shared workers come free."""
    yield tmp_path
    (tmp_path / "open").touch()


@pytest.fixture
def new_workers(monkeypatch):
    """Have the test's runs start workers of their own, from the server that is there."""
    monkeypatch.setattr(process, "_idle", idle := [])
    yield
    for each in idle:
        each.end()


@pytest.fixture
def new_server(monkeypatch, new_workers):
    """Keep a test that changes the environment from ending the server that the others share."""
    monkeypatch.setattr(process, "_servers", servers := {})
    yield
    for each in servers.values():
        each.close()
