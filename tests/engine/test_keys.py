import pytest

from dandyroll_engine.keys import KeyFileError, create_key, read_key, read_keys
from dandyroll_engine.watermark import XARG, Watermark


def test_a_new_key_is_random_private_and_never_replaced(tmp_path):
    path = create_key(tmp_path, "acme-1")
    create_key(tmp_path, "acme.2")
    keys = read_keys(tmp_path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert keys["acme-1"] != keys["acme.2"]
    with pytest.raises(KeyFileError, match="exists"):
        create_key(tmp_path, "acme-1")
    assert read_keys(tmp_path) == keys


@pytest.mark.parametrize("saved", ["{}", "{}\n", "\ufeff{}\r\n", "\n  {} \n\n"])
@pytest.mark.parametrize("key", [0, 2**64 - 1])
def test_a_key_reads_the_same_however_it_was_saved(tmp_path, saved, key):
    (tmp_path / "a.key").write_bytes(saved.format(key).encode())
    assert read_key(tmp_path, "a") == key


@pytest.mark.parametrize(
    "content", [b"", b"-7654321", b"0x7654321", b"7654321 1", b"7654321" * 3, b"%d" % 2**64, "7654321".encode("utf-16")]
)
def test_a_bad_key_file_is_named_and_not_quoted(tmp_path, content):
    (tmp_path / "a.key").write_bytes(content)
    with pytest.raises(KeyFileError, match=r"a\.key: expected one decimal") as error:
        read_key(tmp_path, "a")
    assert "7654321" not in str(error.value)


@pytest.mark.parametrize("key_id", ["../a", "/a", "", "a\n", "1234567890123456789", "a" * 49])
def test_an_id_is_neither_a_path_nor_a_secret(tmp_path, key_id):
    with pytest.raises(KeyFileError, match="a key id is"):
        read_key(tmp_path, key_id)
    with pytest.raises(ValueError, match="key") as error:
        Watermark(key=key_id)
    assert "1234567890" not in str(error.value)


@pytest.mark.parametrize(
    "fields", [{}, {"alpha": 0.5}, {"scheme": "synthid", "layers": 3}, {"scheme": "greenlist", "hard": True}]
)
def test_a_mark_survives_the_trip_to_the_plugin(fields):
    mark = Watermark(key="a", context_width=2, dedup="all", **fields)
    assert Watermark.from_xargs({XARG: mark.to_json()}) == mark


def test_a_parameter_of_another_scheme_is_refused():
    with pytest.raises(ValueError, match="layers belongs to the scheme synthid"):
        Watermark(key="a", scheme="gumbel", layers=3)
