import os

import pytest

from aiocomm.core.host_id import read_host_id


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"i-01234567812345678", 0x1234567812345678),
        (b"i-0ABCDEFabcdef0123 and the rest\xff\n", 0xABCDEFABCDEF0123),
        (b"", 0),
        (b"i-012345678", 0),
        (b"i-0abcdefghabcdefgh", 0),
        (b"i-01234_67812345678", 0),
        (b"i-0 234567812345678", 0),
        (b"i-00x34567812345678", 0),
        (b"i-0123456781234567\n", 0),
    ],
)
def test_the_host_id_is_exactly_16_hex_digits_after_3_characters(tmp_path, content, expected):
    path = tmp_path / "tag"
    path.write_bytes(content)
    assert read_host_id(str(path)) == expected


def test_a_file_that_cannot_be_read_gives_zero(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (None, "nul\0", str(tmp_path), f"{tmp_path}/missing", f"{tmp_path}/pipe"):
        assert read_host_id(path) == 0
