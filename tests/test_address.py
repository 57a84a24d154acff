import contextlib
import pickle
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiocomm.address import Address, split_host_port
from aiocomm.errors import ConfigError

addresses = st.builds(
    Address,
    st.sampled_from(["localhost", "node_1.example.", "fe80::1%eth0"]) | st.ip_addresses().map(str),
    st.integers(0, 65535),
    st.integers(0, 2**64 - 1),
    st.dictionaries(st.sampled_from(["segment_size", "huge_pages"]), st.integers(0, 2**64 - 1)),
)


@given(addresses)
def test_every_form_reads_back(address):
    assert Address.parse(address) is address
    assert Address.parse(str(address)) == address
    for copy in (Address.parse(bytes(address)), pickle.loads(pickle.dumps(address))):
        assert (copy, copy.attributes) == (address, address.attributes)


def test_text_brackets_ipv6_and_leaves_out_a_zero_uid():
    assert str(Address("::1", 80, 0xAB)) == "aiocomm://[::1]:80/00000000000000ab"
    assert str(Address("node", 80)) == "aiocomm://node:80"
    assert Address("::1", 80, 0xAB).authority == "[::1]:80"


@pytest.mark.parametrize(
    "value", ["node:80", " AIOCOMM://node:80/\n", ("node", 80), ["node", 80], b"node:80\n"]
)
def test_parse_takes_the_usual_spellings(value):
    assert Address.parse(value) == Address("node", 80)


def test_attributes_lengthen_the_bytes_but_do_not_affect_equality():
    plain, described = Address("node", 80, 1), Address("node", 80, 1, {"segment_size": 1024})
    assert len({plain, described}) == 1
    assert len(bytes(plain)) < len(bytes(described))


def test_an_address_cannot_be_changed():
    attributes = {"segment_size": 1024}
    address = Address("node", 80, 1, attributes)
    attributes.clear()
    assert address.attributes == {"segment_size": 1024}
    with pytest.raises(TypeError):
        address.attributes["segment_size"] = 1
    with pytest.raises(AttributeError):
        address.port = 81


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("", "empty"),
        (":80", "empty"),
        ("node", "no port"),
        ("::1:80", "no port"),
        ("node:http", "number"),
        ("node:65536", "0 to 65535"),
        ("no de:80", "not a host name"),
        ("a..b:80", "not a host name"),
        ("[::1:80", "IPv6"),
        ("tcp://node:80", "scheme"),
        ("node:80/abc", "16 hexadecimal"),
        (("node", "80"), "must be an int"),
        (("node", 80, 1), "3 items"),
        ((None, 80), "must be a str"),
        (None, "NoneType"),
        (b"\x00\xff", "not an address"),
        (b"\xc1\x02", "version 2"),
    ],
)
def test_a_bad_address_is_refused_with_the_cause(value, cause):
    with pytest.raises(ConfigError, match=cause):
        Address.parse(value)


@pytest.mark.parametrize("unit", ["a", b"a"])
def test_huge_input_is_refused_without_being_quoted(unit):
    with pytest.raises(ConfigError, match="too long") as caught:
        Address.parse(unit * 10_000_000)
    assert len(str(caught.value)) < 200


def test_bytes_cut_short_or_extended_are_refused():
    data = bytes(Address("node", 80, 1, {"segment_size": 1024}))
    for damaged in [data + b"\0", *(data[:length] for length in range(len(data)))]:
        with pytest.raises(ConfigError):
            Address.parse(damaged)


@given(st.text() | st.binary() | st.binary().map((b"\xc1\x01" + bytes(10)).__add__))
def test_junk_raises_only_config_error(value):
    with contextlib.suppress(ConfigError):
        Address.parse(value)


@pytest.mark.parametrize(
    "value", ["s3cret@node:80", "tcp://s3cret@node:80", b"s3cret@node:80", ("s3cret@node", 80)]
)
def test_a_unique_id_is_recognised_and_its_secret_kept(value):
    with pytest.raises(ConfigError, match=r"unique_id.*Communicator") as caught:
        Address.parse(value)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("node", ("node", None)),
        ("node:0", ("node", 0)),
        ("::1", ("::1", None)),
        ("[::1]", ("::1", None)),
        ("[::1]:80", ("::1", 80)),
    ],
)
def test_split_host_port_makes_the_port_optional(text, expected):
    assert split_host_port(text) == expected
