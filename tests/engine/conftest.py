import pytest


@pytest.fixture
def gate(tmp_path):
    """The folder of gated jobs. Whatever happens, they end, so that shared workers come free."""
    yield tmp_path
    (tmp_path / "open").touch()
