import shutil
import signal
from contextlib import ExitStack

import pytest
from hypothesis import settings

from tests.helpers import FAST_FAULTS, TINY_TASK, ForkedFleet

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# A background job ignores SIGINT, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def task(tmp_path):
    """The tiny task, in a folder of its own."""
    (tmp_path / "task").mkdir()
    return shutil.copyfile(TINY_TASK, tmp_path / "task" / "tiny.py")


@pytest.fixture
def make_fleet(tmp_path):
    with ExitStack() as fleets:

        def make(peers, name="net", **settings):
            return fleets.enter_context(
                ForkedFleet(tmp_path / name, peers, **FAST_FAULTS | settings)
            )

        yield make
