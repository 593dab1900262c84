"""The token ids of texts and pairs, against sentence-transformers and transformers, and the refusals."""

import dataclasses
import functools
import itertools

import pytest
from sentence_transformers import SentenceTransformer

from steadylm.checkpoint.hub import open_checkpoint
from steadylm.checkpoint.pooling import PoolingConfig
from steadylm.config.settings import DEFAULT_MODEL, Settings
from steadylm.frontend.pooling_processor import PoolingProcessor
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.scheduler.capacity import Capacity
from steadylm.text.pooling_tokenizer import PoolingTokenizer
from steadylm.text.tokenizer import load_tokenizer

BERT, XLM_ROBERTA = "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/xlm-roberta-base"
LIMIT = 16
TEXTS = ["Hello, World!", "  Spaces around\n", "", "Ünïcödé 日本語 🙂", "a [SEP] </s> B", "one two three " * 20]
CONFIG = PoolingConfig("embed", "mean", True, LIMIT, 384, prompts={"query": "Find me: "})


@functools.cache
def hf_tokenizer(model):
    return load_tokenizer(open_checkpoint(model, weights=False).folder)


@functools.cache
def reference_tokenizer(model):
    """Another copy, because transformers leaves its truncation set in the one that it is called on."""
    return hf_tokenizer.__wrapped__(model)


def processor(model=BERT, tokenizer=None, settings=None, **changes):
    config, tokenizer = dataclasses.replace(CONFIG, **changes), tokenizer or hf_tokenizer(model)
    pooling_tokenizer = PoolingTokenizer(tokenizer, config.do_lower_case, is_for_pairs=config.task == "score")
    capacity = Capacity(max_batch_size=2, max_num_tokens=64, max_seq_len=LIMIT, num_blocks=4, block_size=8)
    return PoolingProcessor(pooling_tokenizer, config, len(tokenizer), settings or Settings(), capacity)


def row(**inputs):
    lists = {name: value if isinstance(value, list) else [value] for name, value in inputs.items()}
    return {name: [each.encode() if isinstance(each, str) else each for each in items] for name, items in lists.items()}


def requests(processor, *rows):
    return [sequence.request for sequence in processor.process(rows)[1]]


@pytest.mark.parametrize("model", [BERT, XLM_ROBERTA, DEFAULT_MODEL])
@pytest.mark.parametrize("side", ["left", "right"])
def test_texts_have_the_ids_that_transformers_gives(model, side):
    texts = [text for text in TEXTS if text or model != DEFAULT_MODEL]  # it has no special tokens to embed
    reference = reference_tokenizer(model)
    reference.truncation_side = side
    rows = [row(text_input=text, truncate_prompt_tokens=-1, truncation_side=side) for text in texts]
    expected = reference(texts, truncation=True, max_length=LIMIT)["input_ids"]
    assert [list(each.prompt_ids) for each in requests(processor(model), *rows)] == expected


@pytest.mark.parametrize("model", [BERT, XLM_ROBERTA, DEFAULT_MODEL])
@pytest.mark.parametrize("limit", [LIMIT - 1, LIMIT])
def test_pairs_of_all_lengths_are_cut_as_transformers_cuts_them(model, limit):
    reference, scorer = reference_tokenizer(model), processor(model, task="score")
    reference.truncation_side = "right"
    for query_len, document_len in itertools.product(range(1, LIMIT + 4), range(LIMIT + 4)):
        query, document = " a" * query_len, " b" * document_len
        expected = reference([(query, document)], truncation="longest_first", max_length=limit)
        (request,) = requests(scorer, row(query=query, documents=[document], truncate_prompt_tokens=limit))
        assert list(request.prompt_ids) == expected["input_ids"][0], (query_len, document_len)
        types = expected.get("token_type_ids", [[0]])[0]
        assert request.pooling.second_segment_start == (types.index(1) if 1 in types else None)


@pytest.mark.parametrize("prompt_name", [None, "", "query"])
def test_prompts_are_put_in_front_and_skipped_as_in_sentence_transformers(prompt_name):
    model = SentenceTransformer(BERT, device="cpu")
    expected = model.preprocess(["Hello"], prompt="" if prompt_name == "" else CONFIG.prompts["query"])
    options = {} if prompt_name is None else {"prompt_name": prompt_name}
    embedder = processor(default_prompt_name="query", include_prompt=False)
    (request,) = requests(embedder, row(text_input="Hello", **options))
    assert list(request.prompt_ids) == expected["input_ids"][0].tolist()
    assert request.pooling.num_skipped_tokens == expected.get("prompt_length", 0)


def test_lower_casing_spares_special_tokens():
    cased = "google-bert/bert-base-cased"
    embedder = processor(tokenizer=hf_tokenizer.__wrapped__(cased), do_lower_case=True)
    (request,) = requests(embedder, row(text_input="Hello [MASK] World"))
    assert list(request.prompt_ids) == reference_tokenizer(cased)("hello [MASK] world")["input_ids"]


def test_token_ids_are_taken_as_they_are_and_keep_their_special_tokens_when_cut():
    ids = [101, *range(2000, 2030), 102]
    cut, bare, wrapped, padded = (
        requests(processor(), each)[0].prompt_ids
        for each in (
            row(input_ids=ids, truncate_prompt_tokens=4),
            row(input_ids=ids[1:-1], truncate_prompt_tokens=4),
            row(input_ids=[2000], add_special_tokens=True),
            row(input_ids=[2000, -1], input_lengths=1),
        )
    )
    assert (cut, bare) == ((101, 2000, 2001, 102), (2000, 2001, 2002, 2003))
    assert (wrapped, padded) == ((101, 2000, 102), (2000,))


def test_max_tokens_per_doc_cuts_only_documents_and_to_what_fits():
    def lengths(**options):
        (request,) = requests(processor(task="score"), row(query="a " * 8, documents=["b " * 30], **options))
        return request.prompt_ids.count(1037), request.prompt_ids.count(1038)

    assert lengths(max_tokens_per_doc=2) == (8, 2)
    assert lengths(max_tokens_per_doc=4096) == (8, 5)
    assert lengths(max_tokens_per_doc=4096, max_tokens_per_query=3) == (3, 10)


def test_an_input_may_have_exactly_the_limit():
    assert len(requests(processor(), row(text_input="a " * 14))[0].prompt_ids) == LIMIT
    with pytest.raises(RequestError, match=r"^text_input\[1\] has 17 tokens; the limit is 16") as refusal:
        requests(processor(), row(text_input="a"), row(text_input="a " * 15))
    assert refusal.value.code is ErrorCode.CONTEXT_LENGTH_EXCEEDED


@pytest.mark.parametrize(
    ("task", "rows", "message"),
    [
        ("embed", [row()], "exactly one of text_input and input_ids; this request has neither"),
        ("embed", [row(text_input="a", input_ids=[1])], "this request has both"),
        ("embed", [row(text_input="a", input_lengths=1)], "input_lengths goes with input_ids"),
        ("embed", [row(text_input="a"), row(text_input=b"\xff")], r"text_input\[1\] must be UTF-8"),
        ("embed", [row(input_ids=[1]), row(input_ids=[99999])], r"input_ids\[1\] must be from 0 to 30521.*LangChain"),
        ("embed", [row(input_ids=[])], r"input_ids\[0\] is empty"),
        ("embed", [row(input_ids=[1], prompt_name="query")], "prompt_name goes with text only"),
        ("embed", [row(text_input="", add_special_tokens=False)], r"text_input\[0\] is empty"),
        ("embed", [row(text_input="a", prompt_name="passage")], "not a prompt of the model; it has query"),
        ("embed", [row(text_input="a", dimensions=385)], "dimensions must be at most 384"),
        ("embed", [row(text_input="a", dimensions=size) for size in (1, 2)], "dimensions must be the same"),
        ("embed", [row(text_input="a", priority=rank) for rank in (1, 2)], "priority must be the same"),
        ("embed", [row(text_input="a", truncate_prompt_tokens=2)], "must be -1, or from 3 to 16"),
        ("embed", [row(text_input="a", truncate_prompt_tokens=17)], "must be -1, or from 3 to 16"),
        ("embed", [row(text_input="a")] * 7, "has 7 items; the limit is 6 .max_batch_size plus max_queued_requests"),
        ("embed", [row(text_input="a " * 14)] * 3, "more than 40 tokens in all"),
        ("score", [row(documents=["a"])], "query is required"),
        ("score", [row(query="a", documents=[])], "documents is missing or empty"),
        ("score", [row(query="a", documents=["b", "b " * 13])], r"documents\[1\] has 17 tokens together with its"),
        ("score", [row(query=each, documents=["b"]) for each in ("a", "a " * 13)], r"documents\[1\] has 17"),
        ("score", [row(query="a " * 13, documents=["b"], max_tokens_per_doc=9)], r"documents\[0\] has 17"),
    ],
)
def test_refusals_name_the_input_and_its_limit(task, rows, message):
    with pytest.raises(RequestError, match=message):
        requests(processor(task=task, settings=Settings(max_queued_requests=4, max_queued_tokens=8)), *rows)
