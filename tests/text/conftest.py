import pytest

from steadylm.text.tokenizer import load_tokenizer
from steadylm.text.vocabulary import Vocabulary


@pytest.fixture(scope="session", params=["real_model", "tiny_model"], ids=["byte-level", "sentencepiece"])
def tokenizer(request):
    return load_tokenizer(request.getfixturevalue(request.param))


@pytest.fixture(scope="session")
def vocabulary(tokenizer):
    return Vocabulary(tokenizer, len(tokenizer))
