"""Sizes in bytes, as text."""

import pytest

import runnext
from runnext_devices.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512 MiB", 512 << 20),
        ("4GB", 4 * 10**9),
        ("4gb", 4 * 10**9),
        ("1.5 gib", 3 << 29),
        ("4Gi", 4 << 30),
        ("1.001 kB", 1001),
        ("1 KB", 1000),
        ("2 Gigabytes", 2 * 10**9),
        ("1 mebibyte", 1 << 20),
        ("100 bytes", 100),
        (" 100\n", 100),
        ("2e9", 2 * 10**9),
        ("1EB", 10**18),
    ],
)
def test_sizes(text, size):
    assert parse_size("it", text) == size


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("10 minutes", "'minutes' is no unit of bytes"),
        ("4 Gbit", "'Gbit' is no unit of bytes"),
        ("4G", "could mean GB or GiB"),
        ("500m", "could mean MB or MiB"),
        ("4 Gb", "could mean bits; for bytes, write GB"),
        ("1,500 MB", "a comma is ambiguous"),
        ("1 GB 500 MB", "not one number and a unit"),
        ("50%", "not one number and a unit"),
        ("-1 GB", "at least one byte"),
        ("0.5", "at least one byte"),
    ],
)
def test_a_doubtful_size_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=f"memory_limit must be .*{cause}"):
        runnext.Executor(memory_limit=text)


def test_only_a_bandwidth_may_be_per_second():
    assert runnext.SimulatedDevice(bandwidth="10 GB/s")._rates == runnext.SimulatedDevice()._rates
    with pytest.raises(ValueError, match="memory must be a size"):
        runnext.SimulatedDevice(memory="10 GB/s")


def test_formatting():
    texts = [format_size(count) for count in (0, 1, 999, 1000, 1_234_567, 8 * 10**10)]
    assert texts == ["0 bytes", "1 byte", "999 bytes", "1 KB", "1.23 MB", "80 GB"]
