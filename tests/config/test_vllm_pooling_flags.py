import shlex

import pytest

from steadylm.system.errors import SetupError
from tests.support.settings import parse_configuration


@pytest.mark.parametrize(
    ("arguments", "values"),
    [
        ("--task embedding", {"task": "embed"}),
        ("--task classify", {"task": "score"}),
        ("--convert embed --runner pooling", {"task": "embed"}),
        ("--runner pooling --convert classify", {"task": "score"}),
        ("--runner generate --convert none", {"task": "auto"}),
        ("""--pooler-config '{"pooling_type": "CLS"}'""", {"pooling_type": "cls"}),
        ("--pooler-config.seq_pooling_type LAST", {"pooling_type": "last"}),
        ("""--override-pooler-config '{"pooling_type": "MEAN"}'""", {"pooling_type": "mean"}),
    ],
)
def test_pooling_flags_become_settings(arguments, values):
    assert parse_configuration(*shlex.split(arguments)).values == values


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--task reward", "steadylm generates text, embeds texts and scores pairs"),
        ("--convert reward", "auto or none or embed or classify"),
        ("--runner draft", "speculative_model"),
        ("--pooler-config.pooling_type ALL", "cls or mean"),
        ("""--pooler-config '{"normalize": false}'""", "normalize.*with each request"),
    ],
)
def test_what_has_no_setting_is_refused(arguments, message):
    with pytest.raises(SetupError, match=message):
        parse_configuration(*shlex.split(arguments))
