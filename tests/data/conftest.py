import pytest

from fedexec.data import batches
from fedexec.data.readers import images, text


@pytest.fixture
def small_batches(monkeypatch):
    """Makes a few kilobytes span many batches, as a large file does."""
    for module in (batches, images, text):
        monkeypatch.setattr(module, "BATCH_BYTES", 512)
