import threading
from contextlib import contextmanager

import pytest

from pages import Client


@pytest.fixture
def reviewing():
    """Serves the page from this process, and gives a client that does what its script does."""
    serving = pytest.importorskip("fedkin.labeling.serving").serving

    @contextmanager
    def opened(run, data, site=None):
        with serving(run, data, site, 0) as (address, review), Client(address) as client:
            worker = threading.Thread(target=review.work)
            worker.start()
            try:
                client.wait()
                yield client
            finally:
                review.stop()
                worker.join()

    return opened
