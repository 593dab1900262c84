"""The time that a chat template's `strftime_now` sees."""

import json
from datetime import date

import pytest

from steadylm.config.settings import Settings
from steadylm.protocol.errors import RequestError
from steadylm.protocol.request import PromptInputs
from steadylm.text.tokenizer import ModelTokenizer, PromptEncoder

MESSAGES = json.dumps([{"role": "user", "content": "Hi"}])
DATED = (
    "{% if strftime_now('%Y') < '2000' %}{{ raise_exception('too early') }}{% endif %}"
    "{{ strftime_now('%F %H:%M|%z|%s|%%s|') }}{% for message in messages %}{{ message.content }}{% endfor %}"
)


@pytest.fixture(scope="module", params=["the model's", "a request's"])
def render(request, tiny_model):
    is_own = request.param == "the model's"
    tokenizer = ModelTokenizer.load(Settings(model=str(tiny_model), chat_template=DATED if is_own else None))
    encoder = PromptEncoder(tokenizer)

    def render(time):
        inputs = PromptInputs(messages=MESSAGES, template_time=time, chat_template=None if is_own else DATED)
        return tokenizer.vocabulary.decode(encoder.encode(inputs).input_ids, skip_special_tokens=False)

    return render


def test_the_given_time_is_rendered_and_affects_no_other_request(render):
    with pytest.raises(RequestError, match="too early"):
        render("1999-12-31T23:59:00Z")
    assert render("2031-01-31T00:30:00+09:00") == "2031-01-31 00:30||1927553400|%s|Hi"
    assert render("2031-01-31") == "2031-01-31 00:00||1927584000|%s|Hi"
    days = {date.today()}
    rendered = render(None)
    assert date.fromisoformat(rendered[:10]) in days | {date.today()}


@pytest.mark.parametrize("time", ["", "tomorrow", "2031-02-30T00:00:00Z", "2031-01-31T00:00:00+25:00"])
def test_a_bad_time_is_refused_by_name(render, time):
    with pytest.raises(RequestError, match="template_time must be an ISO 8601 time"):
        render(time)


def test_a_time_without_messages_is_refused(tiny_model):
    encoder = PromptEncoder(ModelTokenizer.load(Settings(model=str(tiny_model))))
    with pytest.raises(RequestError, match="template_time goes with messages only"):
        encoder.encode(PromptInputs(text_input="Hi", template_time="2031-01-31"))
