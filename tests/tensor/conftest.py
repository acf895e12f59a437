import pytest

from runnext.tensor.fusion import tiling


@pytest.fixture(autouse=True, scope="module")
def _two_tiles_are_worth_a_pass():
    """So that fusion is tried on arrays that are quick to check."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "WORTHWHILE_TILES", 1)
        yield
