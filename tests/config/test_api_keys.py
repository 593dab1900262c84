import pytest

from steadylm.config.api_keys import ApiKeys
from steadylm.system.errors import SetupError

FILE = "# The team's keys\r\nann=sk-1\r\n\r\n  zoë = 'c2s+/Mg=='  # until May\r\nann=\"sk#3\"\r\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "keys").write_bytes(FILE.encode(encoding))
    keys = ApiKeys.collect(None, [], tmp_path / "keys", None)
    assert keys.names == {"sk-1": "ann", "c2s+/Mg==": "zoë", "sk#3": "ann"}
    assert ApiKeys.from_json(keys.to_json()) == keys
    assert "sk-1" not in repr(keys)


@pytest.mark.parametrize("key", ["ann=sk-1", "a:b", "a=1,b=2", "two words", "#'\"", "@file"])
def test_the_single_key_is_never_parsed(key):
    assert ApiKeys.from_environment({"STEADYLM_API_KEY": f"{key}\n"}).names == {key: "default"}


@pytest.mark.parametrize(
    ("named", "cause"),
    [
        ("secret", "Line 1 of --named-api-key"),
        ("secret==", "is not NAME=KEY"),
        ("ann=1\nsecret=", "Line 2 of"),
        ("ann=secret bob=secret2", "is not NAME=KEY"),
        ("ann='secret", "is not NAME=KEY"),
        ("# ann=secret", "There is no key"),
        ("ann=secret,bob=secret", "ann and bob have the same"),
        ("ann=secret-admin", "also the API key of ann"),
    ],
)
def test_a_mistake_is_refused_without_quoting_a_key(named, cause):
    with pytest.raises(SetupError, match=cause) as refusal:
        ApiKeys.collect(None, [named], None, "secret-admin")
    assert "secret" not in str(refusal.value)


def test_a_missing_or_empty_file_does_not_open_the_api(tmp_path):
    with pytest.raises(SetupError, match="cannot be read"):
        ApiKeys.collect(None, [], tmp_path / "keys", None)
    (tmp_path / "keys").touch()
    with pytest.raises(SetupError, match="There is no key"):
        ApiKeys.collect(None, [], tmp_path / "keys", None)
