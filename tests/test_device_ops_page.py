"""The manual's list of what runs where is the one that the op table gives."""

import pytest

pytest.importorskip("scipy")

from device_ops_page import PAGE, up_to_date


def test_the_page_is_up_to_date():
    text = PAGE.read_text("utf-8")
    assert text == up_to_date(text), "run `python tests/device_ops_page.py`, and commit the page"
