import pytest

from steadylm.text.vocabulary import Vocabulary, load_tokenizer


@pytest.fixture(scope="session", params=["real_model", "tiny_model"], ids=["byte-level", "sentencepiece"])
def tokenizer(request):
    return load_tokenizer(request.getfixturevalue(request.param))


@pytest.fixture(scope="session")
def vocabulary(tokenizer):
    return Vocabulary(tokenizer, len(tokenizer))
