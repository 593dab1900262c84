"""The table of settings, from which the flags, YAML keys, variables, config.pbtxt parameters and docs derive.

Other servers' names are in `trtllm_compat.py` and `vllm_compat.py`. After a change here, run `scripts/generate`.
"""

import dataclasses
import json
import math
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, StrEnum, auto
from typing import Any
from urllib.parse import urlsplit

from steadylm.config.output_formats import REASONING_FORMAT_NAMES, TOOL_FORMAT_NAMES
from steadylm.system.errors import SetupError

API_KEY_VARIABLE = "STEADYLM_API_KEY"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_REVISION = "main"
MAX_LORA_ADAPTERS = 256
MAX_LORA_NAME_LENGTH = 128
_LORA_NAME = re.compile(rf"[\w.:@/-]{{1,{MAX_LORA_NAME_LENGTH}}}", re.ASCII)  # safe in logs, metric labels and URLs
_ORIGIN = re.compile(r"null|[a-z][a-z\d+.-]*://([\w.-]+|\[[\da-f:.]+\])(:\d{1,5})?", re.ASCII)
_INT32_MAX = 2**31 - 1
_MULTIPLIERS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}  # as in vLLM


def parse_lora_setting(text: str | None) -> dict[str, str]:
    """Map adapter names to paths. The text is shell-quoted, as in `sql=/a 'poems=/my b'`. Raises ValueError."""
    paths: dict[str, str] = {}
    for word in shlex.split(text or ""):
        name, _, path = word.partition("=")
        if not _LORA_NAME.fullmatch(name) or not path or name in paths or len(paths) == MAX_LORA_ADAPTERS:
            raise ValueError
        paths[name] = path
    return paths


def format_lora_setting(paths: Mapping[str, str]) -> str:
    return shlex.join(f"{name}={path}" for name, path in paths.items())


@dataclass(frozen=True)
class SettingType:
    """A setting's type and range. Every source supplies text, and `parse` raises ValueError if the text is invalid."""

    metavar: str
    description: str
    parse: Callable[[str], Any]
    is_list: bool = False
    """Whether a YAML or JSON list may give the value."""


def _integer(low: int, high: int = _INT32_MAX) -> SettingType:
    def parse(text: str) -> int:
        scaled = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)([kmgKMG])", text)
        value = float(Decimal(scaled[1]) * _MULTIPLIERS[scaled[2]] if scaled else text)  # accepts 6e5 and 512.0 too
        if not (value.is_integer() and low <= value <= high):
            raise ValueError
        return int(value)

    upper_limit = "up" if high >= _INT32_MAX else f"to {high:,}"
    return SettingType("N", f"a whole number from {low:,} {upper_limit}", parse)


def _keyword_or(keyword: int | str, other: SettingType) -> SettingType:
    def parse(text: str) -> Any:
        return keyword if text.lower() == str(keyword) else other.parse(text)

    return SettingType(f"[{keyword}|{other.metavar}]", f"{keyword} or {other.description}", parse)


def _choice(*choices: str) -> SettingType:
    lowered = [choice.lower() for choice in choices]
    metavar = f"[{'|'.join(choices)}]"
    return SettingType(metavar, " or ".join(choices), lambda text: choices[lowered.index(text.lower())])


def _parse_text(text: str) -> str:
    if b"\0" in text.encode(errors="surrogateescape"):  # settings reach Triton in environment variables
        raise ValueError
    return text


def _parse_number(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError
    return float(text)


def _parse_fraction(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise ValueError
    return float(text)


def _parse_boolean(text: str) -> bool:
    is_true = text.lower() in ("true", "yes", "on", "1")
    if not is_true and text.lower() not in ("false", "no", "off", "0"):
        raise ValueError
    return is_true


def _parse_endpoint(text: str) -> str:
    url = text if "://" in text else f"grpc://{text}"
    parts = urlsplit(_parse_text(url))
    if parts.scheme not in ("grpc", "http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError
    return url


def _parse_integers(text: str) -> tuple[int, ...]:
    return tuple(map(_integer(1).parse, text.strip("[]()").replace(",", " ").split()))


def _list_of(metavar: str, description: str, parse_item: Callable[[str], str]) -> SettingType:
    """The items are separated by commas or spaces. They may be in brackets, as in JSON or a Python tuple."""

    def parse(text: str) -> tuple[str, ...]:
        words = (text[1:].rstrip("])") if text.startswith(("[", "(")) else text).replace(",", " ").split()
        return tuple(word if word == "*" else parse_item(word) for word in (each.strip("\"'") for each in words))

    return SettingType(f"{metavar},...", f"`*` or a list of {description}", parse, is_list=True)


def _parse_origin(text: str) -> str:
    """Returns the origin as a browser sends it: in lower case, without a final slash or a default port."""
    origin = text.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise ValueError
    return re.sub("^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def _parse_host(text: str) -> str:
    return _parse_text(text).lower()


def _parse_token(text: str) -> str:
    if not re.fullmatch(r"[\w-]+", text, re.ASCII):
        raise ValueError
    return text


TEXT = SettingType("TEXT", "text", _parse_text)
NUMBER = SettingType("X", "a number", _parse_number)
BOOLEAN = SettingType("[true|false]", "true or false", _parse_boolean)
INTEGER_LIST = SettingType("N,N,...", "a list of whole numbers from 1 up", _parse_integers, is_list=True)
NAMED_PATHS = SettingType(
    "NAME=PATH",
    f"up to {MAX_LORA_ADAPTERS} words of the form NAME=PATH, whose names differ"
    f" and have up to {MAX_LORA_NAME_LENGTH} ASCII letters, digits and marks of `._-:@/`",
    lambda text: format_lora_setting(parse_lora_setting(_parse_text(text))),
)
_FRACTION = SettingType("FRACTION", "a number above 0 and at most 1", _parse_fraction)
_ENDPOINT = SettingType("URL", "a grpc://, http:// or https:// URL", _parse_endpoint)
_ORIGINS = _list_of("ORIGIN", "origins such as `https://chat.example.com:8443`, without a path", _parse_origin)
_METHODS = _list_of("METHOD", "HTTP methods", lambda text: _parse_token(text).upper())
_HEADER_NAMES = _list_of("NAME", "header names", _parse_token)
_HOSTS = dataclasses.replace(_list_of("HOST", "", _parse_host), description="a list of hosts")
_GROUP_SIZE = _integer(1, 64)
_DECODING_TYPES = ("NGram", "DraftTarget", "MTP")


class Topic(StrEnum):
    """The heading that a setting is listed under."""

    MODEL = "Model and tokenizer"
    BATCHING = "Batching"
    KV_CACHE = "KV cache"
    LIMITS = "Limits and timeouts"
    SPECULATION = "Speculative decoding"
    IMAGES = "Images"
    LORA = "LoRA adapters"
    UPDATES = "Updates without a restart"
    DEVICE = "Device and precision"
    PARALLELISM = "Parallelism"
    CUDA_GRAPHS = "CUDA graphs"
    GPU_KERNELS = "GPU kernels"
    MONITORING = "Logs, statistics and traces"
    GATEWAY = "The gateway"


class Effect(Enum):
    """What a setting can do to an answer's tokens, logprob bits and text. It decides how a fingerprint covers it."""

    NONE = auto()
    LIMIT = auto()
    """The setting can only refuse a request or end its output early, so fingerprints leave it out. Failing over to a
    replica, or resuming a batch job, still needs an equal value."""
    ALWAYS = auto()
    RESOLVED = auto()
    """What counts is not its value, but the files that it names or the choice that it leads to. One of the
    `fingerprint_parts.py` modules must cover that."""
    GPU = auto()
    """It changes answers only with the GPU kernels."""
    FAST_GPU = auto()
    """It changes answers only with the GPU kernels, and only without `deterministic`."""


@dataclass(frozen=True)
class Setting:
    name: str
    topic: Topic
    value_type: SettingType
    default: Any
    doc: str
    key: str
    """The setting's dotted path in a YAML file."""
    effect: Effect
    decoding_types: tuple[str, ...] = ()
    """If not empty, the setting has an effect only with these kinds of speculative decoding."""

    @property
    def variable(self) -> str:
        return f"STEADYLM_{self.name.upper()}"


def _setting(topic: Topic, value_type: SettingType, default: Any, **fields: Any) -> Any:
    """Declare a setting. The arguments are those of `Setting`, whose `key` defaults to its name."""
    return dataclasses.field(default=default, metadata={"topic": topic, "value_type": value_type, **fields})


@dataclass(frozen=True)
class Settings:
    # fmt: off
    model: str = _setting(Topic.MODEL, TEXT, DEFAULT_MODEL, effect=Effect.RESOLVED,
        doc="The model to serve: a Hugging Face hub name, or a folder.")
    revision: str = _setting(Topic.MODEL, TEXT, DEFAULT_REVISION, effect=Effect.RESOLVED,
        doc="The branch, tag or commit of a hub `model`, and of its own tokenizer. It is refused with a folder.")
    served_model_name: str | None = _setting(Topic.MODEL, TEXT, None, effect=Effect.NONE,
        doc="The model's name in the OpenAI API. Default: its hub name, or its folder's name.")
    task: str = _setting(Topic.MODEL, _choice("auto", "generate", "embed", "score"), "auto", effect=Effect.RESOLVED,
        doc="Whether the model generates text, embeds texts, or scores pairs of texts. `auto` decides from its files.")
    pooling_type: str = _setting(
        Topic.MODEL, _choice("auto", "cls", "mean", "last", "max"), "auto", effect=Effect.RESOLVED,
        doc="How an embedding model pools its tokens' states. `auto` reads sentence-transformers' files.")
    tokenizer: str | None = _setting(Topic.MODEL, TEXT, None, effect=Effect.RESOLVED,
        doc="A hub name or a folder to load the tokenizer from. Default: the model's own tokenizer.")
    chat_template: str | None = _setting(Topic.MODEL, TEXT, None, effect=Effect.RESOLVED,
        doc="A Jinja chat template to use instead of the model's: a file, or the template's text.")
    tool_parser: str = _setting(
        Topic.MODEL, _choice("auto", *TOOL_FORMAT_NAMES), "auto", effect=Effect.RESOLVED,
        doc="The format in which the model writes tool calls. `auto` detects it from the chat template.")
    reasoning_parser: str = _setting(
        Topic.MODEL, _choice("auto", *REASONING_FORMAT_NAMES), "auto", effect=Effect.RESOLVED,
        doc="`think` returns the text in `<think>` tags as `reasoning_content`. `auto` decides from the chat template.")
    generation_config: str = _setting(Topic.MODEL, _choice("auto", "trtllm", "vllm"), "trtllm", effect=Effect.RESOLVED,
        doc="`auto` takes the sampling defaults from the checkpoint's generation_config.json. The other two do not.")
    add_special_tokens: bool = _setting(Topic.MODEL, BOOLEAN, True, effect=Effect.ALWAYS,
        doc="Add special tokens such as BOS when tokenizing `text_input`. A request can override this.")
    skip_special_tokens: bool = _setting(Topic.MODEL, BOOLEAN, True, effect=Effect.ALWAYS,
        doc="Leave special tokens out of the output text. A request can override this.")
    exclude_input_in_output: bool = _setting(Topic.MODEL, BOOLEAN, True, effect=Effect.ALWAYS,
        doc="Leave the prompt out of an unstreamed output. A request can override this.")

    max_batch_size: int = _setting(Topic.BATCHING, _integer(1, 65536), 256, effect=Effect.NONE,
        doc="Maximum number of sequences that run at once.")
    max_num_tokens: int | None = _setting(Topic.BATCHING, _integer(1), None, effect=Effect.NONE,
        doc="Maximum tokens in one step. Longer prompts are prefilled in chunks. Default: 8,192 on a GPU, 512 on a CPU."
        " On a CPU with 512 or less, long prompts get only about half a second of each step while any request is"
        " decoding, which is from 32 to 320 tokens. An encoder raises it to `max_seq_len`.")
    max_seq_len: int | None = _setting(Topic.BATCHING, _integer(2), None, effect=Effect.LIMIT,
        doc="Maximum tokens of prompt plus output. Default: the model's context length, or the KV cache if smaller.")
    capacity_scheduler_policy: str = _setting(
        Topic.BATCHING, _choice("MAX_UTILIZATION", "GUARANTEED_NO_EVICT"), "MAX_UTILIZATION", effect=Effect.NONE,
        key="scheduler_config.capacity_scheduler_policy",
        doc="`MAX_UTILIZATION` preempts sequences when the KV cache is full, and for priority and fairness."
        " `GUARANTEED_NO_EVICT` never preempts, and reserves room for each request's longest possible output.")
    disable_overlap_scheduler: bool | None = _setting(Topic.BATCHING, BOOLEAN, None, effect=Effect.NONE,
        doc="Schedule a step only after the previous one has finished. Default: true on a CPU, false on a GPU.")
    stream_interval: int | str = _setting(
        Topic.BATCHING, _keyword_or("auto", _integer(1)), "auto", effect=Effect.NONE,
        doc="Tokens in each streamed response after the first. `auto` raises this as the number of streams grows.")

    kv_cache_max_tokens: int | None = _setting(Topic.KV_CACHE, _integer(2), None, effect=Effect.NONE,
        key="kv_cache_config.max_tokens", doc="An upper limit on the size of the KV cache, in tokens.")
    kv_cache_free_gpu_memory_fraction: float | None = _setting(Topic.KV_CACHE, _FRACTION, None, effect=Effect.NONE,
        key="kv_cache_config.free_gpu_memory_fraction",
        doc="The KV cache's fraction of the memory that is free after loading. Default: 0.5 on a CPU, 0.9 on a GPU.")
    memory_share: float | None = _setting(Topic.KV_CACHE, _FRACTION, None, effect=Effect.NONE,
        doc="This model's share of the memory for KV caches, which `free_gpu_memory_fraction` is multiplied by."
        " Default: 1, or with several models a part of what the others' shares leave.")
    reserved_memory_bytes: int = _setting(Topic.KV_CACHE, _integer(0, 2**53), 0, effect=Effect.NONE,
        doc="Memory that does not count as free when the KV cache is sized. `steadylm serve` adds the weights of the"
        " models that it has yet to load.")
    kv_cache_tokens_per_block: int = _setting(Topic.KV_CACHE, _integer(1, 1024), 32, effect=Effect.NONE,
        key="kv_cache_config.tokens_per_block", doc="The size of a KV cache block, in tokens.")
    kv_cache_enable_block_reuse: bool = _setting(Topic.KV_CACHE, BOOLEAN, True, effect=Effect.NONE,
        key="kv_cache_config.enable_block_reuse", doc="Enable the prefix cache, which reuses blocks across requests.")
    kv_cache_dtype: str = _setting(Topic.KV_CACHE, _choice("auto", "fp8"), "auto", effect=Effect.RESOLVED,
        key="kv_cache_config.dtype",
        doc="The KV cache's data type. `auto` is the activations' type. On a CPU with bfloat16, int8 or int4 matmuls it"
        " is int16 with scales, and attention multiplies integers."
        " `fp8` is E4M3 with a scale of 1, and changes answers slightly.")
    kv_cache_host_cache_size: int = _setting(Topic.KV_CACHE, _integer(0, 2**53), 0, effect=Effect.NONE,
        key="kv_cache_config.host_cache_size", doc="Bytes of CPU memory that evicted prefixes are offloaded to.")

    max_queued_requests: int = _setting(Topic.LIMITS, _integer(1), 4096, effect=Effect.NONE,
        doc="Maximum sequences accepted beyond `max_batch_size`. Further requests get UNAVAILABLE.")
    max_queued_tokens: int = _setting(Topic.LIMITS, _integer(1), 4_000_000, effect=Effect.NONE,
        doc="Maximum tokens accepted beyond the KV cache's size, counting prompts, logit biases and word lists."
        " Further requests get UNAVAILABLE.")
    max_prompt_bytes: int = _setting(Topic.LIMITS, _integer(1), 2 * 2**20, effect=Effect.LIMIT,
        doc="Maximum bytes of text in one request. A larger request is refused before it is tokenized.")
    max_beam_width: int = _setting(Topic.LIMITS, _integer(1, 128), 32, effect=Effect.LIMIT,
        doc="The widest [beam search](beam-search.md) that a request may ask for. 1 turns beam search off.")
    request_timeout_s: int = _setting(Topic.LIMITS, _integer(0), 3600, effect=Effect.NONE,
        doc="Seconds after which a request ends with the finish reason `timeout`. 0 means no limit.")
    stall_timeout_s: int = _setting(Topic.LIMITS, _integer(1), 120, effect=Effect.NONE,
        doc="Restart an engine that has work but completes no step for this many seconds.")
    max_engine_restarts: int = _setting(Topic.LIMITS, _integer(0), 5, effect=Effect.NONE,
        doc="Maximum consecutive restarts of an engine that fails within a minute each time.")
    drain_timeout_s: int = _setting(Topic.LIMITS, _integer(0), 30, effect=Effect.NONE,
        doc="Seconds that running requests get to finish after SIGTERM.")

    speculative_decoding_type: str | None = _setting(
        Topic.SPECULATION, _choice(*_DECODING_TYPES), None, effect=Effect.NONE,
        key="speculative_config.decoding_type",
        doc="What proposes draft tokens: the sequence's own text (`NGram`), a smaller model (`DraftTarget`) or"
        " DeepSeek's multi-token prediction layer (`MTP`). Answers stay the same. Default: no speculative decoding.")
    speculative_max_draft_len: int = _setting(Topic.SPECULATION, _integer(0, 1024), 7, effect=Effect.NONE,
        key="speculative_config.max_draft_len", decoding_types=_DECODING_TYPES,
        doc="Maximum draft tokens for a sequence in one step.")
    speculative_max_concurrency: int | None = _setting(Topic.SPECULATION, _integer(0), None, effect=Effect.NONE,
        key="speculative_config.max_concurrency", decoding_types=_DECODING_TYPES,
        doc="Propose no drafts while more sequences than this run. Default (also for 0): 4 on a CPU, 32 on a GPU.")
    speculative_model: str | None = _setting(Topic.SPECULATION, TEXT, None, effect=Effect.NONE,
        key="speculative_config.speculative_model", decoding_types=("DraftTarget",),
        doc="The draft model for `DraftTarget`: a hub name or a folder. It must have the served model's vocabulary.")
    speculative_max_matching_ngram_size: int = _setting(Topic.SPECULATION, _integer(1, 64), 8, effect=Effect.NONE,
        key="speculative_config.max_matching_ngram_size", decoding_types=("NGram",),
        doc="The longest suffix of a sequence that `NGram` looks up. The longest match wins.")
    speculative_is_use_oldest: bool = _setting(Topic.SPECULATION, BOOLEAN, True, effect=Effect.NONE,
        key="speculative_config.is_use_oldest", decoding_types=("NGram",),
        doc="Among equally long `NGram` matches, take the earliest instead of the latest.")
    enable_parallel_verification: bool | None = _setting(Topic.SPECULATION, BOOLEAN, None, effect=Effect.NONE,
        doc="Sample all of a draft's positions at once instead of one by one. Default: true on a GPU, false on a CPU.")

    enable_images: bool = _setting(Topic.IMAGES, BOOLEAN, True, effect=Effect.LIMIT,
        doc="Take images in prompts, if the model reads them. With false, its vision encoder is never loaded.")
    max_images_per_request: int = _setting(Topic.IMAGES, _integer(0), 16, effect=Effect.LIMIT,
        doc="Maximum images in one request. 0 turns images off.")
    max_image_bytes: int = _setting(Topic.IMAGES, _integer(1, 2**30), 20 * 2**20, effect=Effect.LIMIT,
        doc="Maximum bytes of the image files in one request, together.")
    max_queued_image_bytes: int = _setting(Topic.IMAGES, _integer(1, 2**53), 512 * 2**20, effect=Effect.NONE,
        doc="Maximum bytes of image files in all running and waiting requests. Further images get UNAVAILABLE.")
    max_image_pixels: int = _setting(Topic.IMAGES, _integer(1), 64_000_000, effect=Effect.LIMIT,
        doc="Maximum width times height of one image. A larger image is refused before it is decoded.")
    allowed_media_domains: tuple[str, ...] = _setting(Topic.IMAGES, _HOSTS, (), effect=Effect.LIMIT,
        doc="The hosts from which the gateway may fetch an image's URL. Default: none, so images must be `data:` URLs.")
    encoder_cache_bytes: int = _setting(Topic.IMAGES, _integer(0, 2**53), 512 * 2**20, effect=Effect.NONE,
        doc="Bytes of the vision encoder's outputs that are kept, so that a repeated image is not encoded again.")
    mm_min_pixels: int | None = _setting(Topic.IMAGES, _integer(1), None, effect=Effect.RESOLVED,
        key="mm_processor_kwargs.min_pixels",
        doc="For Qwen: a smaller image is scaled up to this many pixels. Default: the model's own.")
    mm_max_pixels: int | None = _setting(Topic.IMAGES, _integer(1), None, effect=Effect.RESOLVED,
        key="mm_processor_kwargs.max_pixels",
        doc="For Qwen: a larger image is scaled down to this many pixels. Default: the model's own.")
    mm_longest_edge: int | None = _setting(Topic.IMAGES, _integer(1), None, effect=Effect.RESOLVED,
        key="mm_processor_kwargs.size.longest_edge",
        doc="For SmolVLM: the length that an image's longer side is scaled to. Default: the model's own.")
    mm_do_image_splitting: bool | None = _setting(Topic.IMAGES, BOOLEAN, None, effect=Effect.RESOLVED,
        key="mm_processor_kwargs.do_image_splitting",
        doc="For SmolVLM: whether an image is also encoded as tiles. Default: the model's own.")
    mm_max_soft_tokens: int | None = _setting(Topic.IMAGES, _integer(1), None, effect=Effect.RESOLVED,
        key="mm_processor_kwargs.max_soft_tokens",
        doc="For Gemma 4: the most tokens that an image becomes. Default: the model's own.")

    lora: str | None = _setting(Topic.LORA, NAMED_PATHS, None, effect=Effect.RESOLVED,
        doc="A PEFT LoRA adapter that requests can select by NAME. PATH is a folder or a hub name."
        " For several adapters, repeat the flag or use a mapping in YAML.")
    max_loras: int = _setting(Topic.LORA, _integer(1), 16, effect=Effect.NONE,
        key="lora_config.max_loras", doc="Maximum adapters on the device at once. Requests for other adapters wait.")

    lora_update_dir: str | None = _setting(Topic.UPDATES, TEXT, None, effect=Effect.NONE,
        doc="Lets `/v1/load_lora_adapter` load adapters from within this folder while the server runs. Separate several"
        " folders with `:`. Default: no adapter can be loaded or unloaded.")
    max_lora_rank: int = _setting(Topic.UPDATES, _integer(1, 1024), 16, effect=Effect.NONE,
        key="lora_config.max_lora_rank",
        doc="The highest rank of an adapter that is loaded while the server runs. Only `lora_update_dir` needs it.")
    weights_update_dir: str | None = _setting(Topic.UPDATES, TEXT, None, effect=Effect.NONE,
        doc="Lets `/v1/update_weights` take new weights from within this folder. Separate several folders with `:`."
        " Default: the weights cannot be replaced.")

    device: str = _setting(Topic.DEVICE, _choice("auto", "cpu", "cuda"), "auto", effect=Effect.RESOLVED,
        doc="Where the model runs. `auto` uses a GPU if torch finds one.")
    kernels: str = _setting(Topic.DEVICE, _choice("auto", "reference", "triton"), "auto", effect=Effect.RESOLVED,
        doc="The kernels to use, for debugging. `reference` is plain torch. `triton` is the GPU kernels, which are"
        " interpreted on a CPU.")
    dtype: str = _setting(Topic.DEVICE, _choice("auto", "bfloat16"), "auto", effect=Effect.RESOLVED,
        doc="The data type of matmuls. `auto` is float32 on a CPU and the checkpoint's type on a GPU. `bfloat16`"
        " changes answers slightly. It gives the same bits on every CPU, and is faster only with AVX-512 BF16.")
    quantization: str = _setting(Topic.DEVICE, _choice("none", "int8", "int4"), "none", effect=Effect.RESOLVED,
        doc="Quantizes the weights as they load, which changes answers. `int8` is for CPUs only. `int4` has a scale"
        " and a zero point for each 64 weights, and keeps more bits for embeddings and the LM head. With either, a CPU"
        " rounds activations to 8 bits. A checkpoint's quantized weights keep their own format.")
    deterministic: bool = _setting(Topic.DEVICE, BOOLEAN, False, effect=Effect.GPU,
        doc="Make a GPU batch-invariant, so that answers have the same bits under any load. A CPU always is.")
    threads: int | None = _setting(Topic.DEVICE, _integer(1, 1024), None, effect=Effect.NONE,
        doc="Threads for the CPU kernels, over all ranks. Default: the number of cores that the process may use.")

    tp_size: int = _setting(Topic.PARALLELISM, _GROUP_SIZE, 1, effect=Effect.NONE,
        doc="Tensor-parallel size: the ranks that the model is sharded over. Each has a GPU or a share of the cores.")
    ep_size: int = _setting(Topic.PARALLELISM, _keyword_or(-1, _GROUP_SIZE), -1, effect=Effect.NONE,
        doc="Expert-parallel size. -1 means `tp_size` divided by `moe_tensor_parallel_size` if that is set, or else 1.")
    moe_tensor_parallel_size: int = _setting(Topic.PARALLELISM, _keyword_or(-1, _GROUP_SIZE), -1, effect=Effect.NONE,
        doc="The ranks that each MoE expert is sharded over. -1 means `tp_size` divided by `ep_size`.")
    enable_attention_dp: bool = _setting(Topic.PARALLELISM, BOOLEAN, False, effect=Effect.NONE,
        doc="DP attention: divide requests among the ranks instead of attention heads."
        " The batch size and the KV cache size then apply to each rank.")
    dp_size: int = _setting(Topic.PARALLELISM, _GROUP_SIZE, 1, effect=Effect.NONE,
        doc="Data-parallel size: the number of engines, each with a whole model on its own GPUs or cores."
        " The batch size and the KV cache size apply to each engine.")
    gpus_per_node: int | None = _setting(Topic.PARALLELISM, _integer(1), None, effect=Effect.NONE,
        doc="The GPUs in one machine. A larger `tp_size` is refused, because ranks cannot span machines.")

    use_cuda_graph: bool = _setting(Topic.CUDA_GRAPHS, BOOLEAN, True, effect=Effect.NONE,
        doc="Replay steps from CUDA graphs on a GPU. `cuda_graph_config: null` also turns this off.")
    cuda_graph_batch_sizes: tuple[int, ...] | None = _setting(
        Topic.CUDA_GRAPHS, INTEGER_LIST, None, effect=Effect.NONE, key="cuda_graph_config.batch_sizes",
        doc="The decode batch sizes to capture. Default: a series of sizes up to `cuda_graph_max_batch_size`.")
    cuda_graph_max_batch_size: int = _setting(Topic.CUDA_GRAPHS, _integer(0), 0, effect=Effect.NONE,
        key="cuda_graph_config.max_batch_size",
        doc="The largest decode batch to capture. 0 means 512, or `max_batch_size` if that is smaller.")
    cuda_graph_enable_padding: bool = _setting(Topic.CUDA_GRAPHS, BOOLEAN, True, effect=Effect.NONE,
        key="cuda_graph_config.enable_padding", doc="Pad a batch to the next size that has a graph.")
    cuda_graph_max_num_tokens: int | None = _setting(Topic.CUDA_GRAPHS, _integer(0), None, effect=Effect.NONE,
        doc="The largest prefill, mixed or verification step to capture, in tokens. 0 captures none."
        " Default: `max_num_tokens`, or 512 with `enable_attention_dp`.")
    enable_draft_graphs: bool = _setting(Topic.CUDA_GRAPHS, BOOLEAN, True, effect=Effect.NONE,
        doc="Also replay the forward passes that propose draft tokens from CUDA graphs.")

    enable_fp8_matmul: bool = _setting(Topic.GPU_KERNELS, BOOLEAN, True, effect=Effect.FAST_GPU,
        doc="Multiply FP8 weights on FP8 tensor cores if the GPU has them. This quantizes the activations to FP8 too."
        " `deterministic` turns it off.")
    enable_split_k: bool = _setting(Topic.GPU_KERNELS, BOOLEAN, True, effect=Effect.GPU,
        doc="Use split-K for matmuls with few outputs, or with `deterministic` for all with 1,024 inputs or more."
        " The split is the same for every batch size.")
    enable_split_kv_spans: bool = _setting(Topic.GPU_KERNELS, BOOLEAN, True, effect=Effect.FAST_GPU,
        doc="Use split-KV attention over a long context for a few query tokens too, and not only for a single one.")
    enable_mla_decompression: bool = _setting(Topic.GPU_KERNELS, BOOLEAN, True, effect=Effect.FAST_GPU,
        doc="Decompress MLA's keys and values for prefill. `deterministic` turns this off.")
    enable_attention_plan_reuse: bool = _setting(Topic.GPU_KERNELS, BOOLEAN, True, effect=Effect.NONE,
        doc="Plan the attention kernel's work once a step instead of once a layer.")
    tile_table: str = _setting(Topic.GPU_KERNELS, TEXT, "builtin", effect=Effect.RESOLVED,
        doc="Tuned tile sizes for the GPU kernels: `builtin`, `none`, or a file written by `scripts/gpu-check`.")

    log_level: str = _setting(Topic.MONITORING, _choice("info", "debug"), "info", effect=Effect.NONE,
        doc="`debug` shows all of Triton's log.")
    log_requests: bool = _setting(Topic.MONITORING, BOOLEAN, True, effect=Effect.NONE,
        doc="Log a line for each finished request.")
    log_format: str = _setting(Topic.MONITORING, _choice("text", "json"), "text", effect=Effect.NONE,
        doc="The format of the log lines about requests, findings and steps.")
    show_text: bool = _setting(Topic.MONITORING, BOOLEAN, False, effect=Effect.NONE,
        doc="Include the last tokens of prompts and outputs in the status and the log.")
    print_iter_log: bool = _setting(Topic.MONITORING, BOOLEAN, False, effect=Effect.NONE,
        doc="Log a line for each engine step.")
    enable_iter_perf_stats: bool = _setting(Topic.MONITORING, BOOLEAN, True, effect=Effect.NONE,
        doc="List recent engine steps on the gateway's `/metrics`.")
    enable_iter_req_stats: bool = _setting(Topic.MONITORING, BOOLEAN, False, effect=Effect.NONE,
        doc="Add per-request `requestStats` to each step on `/metrics`.")
    iter_stats_max_iterations: int = _setting(Topic.MONITORING, _integer(-1), 1000, effect=Effect.NONE,
        doc="Maximum steps listed on `/metrics`. -1 lists all 4,096 that are kept.")
    return_perf_metrics: bool = _setting(Topic.MONITORING, BOOLEAN, True, effect=Effect.NONE,
        doc="List finished requests on the gateway's `/perf_metrics`.")
    perf_metrics_max_requests: int = _setting(Topic.MONITORING, _integer(-1), 1000, effect=Effect.NONE,
        doc="Maximum requests listed on `/perf_metrics`. -1 lists all 4,096 that are kept.")
    otlp_traces_endpoint: str | None = _setting(Topic.MONITORING, _ENDPOINT, None, effect=Effect.NONE,
        doc="Where to send OpenTelemetry spans: `grpc://HOST:4317` or `http://HOST:4318/v1/traces`.")
    trace_dir: str | None = _setting(Topic.MONITORING, TEXT, None, effect=Effect.NONE,
        doc="The folder for the timeline that is saved when an engine fails. Default: `~/.cache/steadylm/traces`.")
    # fmt: on

    @property
    def expert_parallel_size(self) -> int:
        if self.tp_size == 1:
            return 1
        if self.ep_size > 0 or self.moe_tensor_parallel_size < 0:
            return max(self.ep_size, 1)
        return max(self.tp_size // self.moe_tensor_parallel_size, 1)

    @property
    def takes_images(self) -> bool:
        return self.enable_images and self.max_images_per_request > 0

    @property
    def mm_processor_kwargs(self) -> dict[str, Any]:
        """The options that were given for transformers' image processor, in the form in which it takes them."""
        options = {
            "min_pixels": self.mm_min_pixels,
            "max_pixels": self.mm_max_pixels,
            "size": self.mm_longest_edge and {"longest_edge": self.mm_longest_edge},
            "do_image_splitting": self.mm_do_image_splitting,
            "max_soft_tokens": self.mm_max_soft_tokens,
        }
        return {name: value for name, value in options.items() if value is not None}

    @property
    def attention_dp_size(self) -> int:
        return self.tp_size if self.enable_attention_dp else 1

    @property
    def max_live_sequences(self) -> int:
        """The batch slots of all engines and ranks, and the queue."""
        return self.max_batch_size * self.attention_dp_size * self.dp_size + self.max_queued_requests

    def changed_values(self, effect: Effect) -> dict[str, str]:
        """The settings of this effect as JSON. Defaults are left out, so that a new setting changes no fingerprint."""
        values = ((each, getattr(self, each.name)) for each in SETTINGS.values() if each.effect is effect)
        return {each.name: json.dumps(value) for each, value in values if value != each.default}

    def __post_init__(self) -> None:
        if self.tp_size % self.expert_parallel_size:
            raise SetupError(f"ep_size {self.ep_size} must divide tp_size, which is {self.tp_size}.")
        if self.tp_size > 1 and self.moe_tensor_parallel_size not in (-1, self.tp_size // self.expert_parallel_size):
            raise SetupError(f"moe_tensor_parallel_size times ep_size must be tp_size, which is {self.tp_size}.")
        if self.tp_size > (self.gpus_per_node or self.tp_size):
            raise SetupError(
                f"tp_size {self.tp_size} is more than gpus_per_node {self.gpus_per_node},"
                " and ranks cannot span machines; lower tp_size."
            )
        if self.kv_cache_max_tokens is not None and self.kv_cache_max_tokens < self.kv_cache_tokens_per_block:
            block_size = self.kv_cache_tokens_per_block
            raise SetupError(f"kv_cache_config.max_tokens must be at least one block, which is {block_size} tokens.")
        if self.speculative_decoding_type == "DraftTarget" and not self.speculative_model:
            raise SetupError("DraftTarget needs speculative_config.speculative_model, a hub name or a folder.")
        if self.quantization == "int8" and (self.device == "cuda" or self.kernels != "auto"):
            raise SetupError("quantization int8 is for the CPU's own kernels; set device to cpu and kernels to auto.")


@dataclass(frozen=True)
class GatewaySettings:
    """These have the same sources as `Settings`, but never reach Triton, a model repository or a replica."""

    # fmt: off
    allowed_origins: tuple[str, ...] = _setting(Topic.GATEWAY, _ORIGINS, (), effect=Effect.NONE,
        doc="The web origins whose pages may call the gateway from a browser (CORS). Default: none.")
    allowed_methods: tuple[str, ...] = _setting(Topic.GATEWAY, _METHODS, ("*",), effect=Effect.NONE,
        doc="The methods that pages of `allowed_origins` may use.")
    allowed_headers: tuple[str, ...] = _setting(Topic.GATEWAY, _HEADER_NAMES, ("*",), effect=Effect.NONE,
        doc="The request headers that pages of `allowed_origins` may send.")
    allow_credentials: bool = _setting(Topic.GATEWAY, BOOLEAN, False, effect=Effect.NONE,
        doc="Let pages of `allowed_origins` send cookies, for a proxy that reads them. An API key does not need this.")
    keep_alive_timeout_s: int = _setting(Topic.GATEWAY, _integer(1), 620, effect=Effect.NONE,
        doc="Seconds after which an unused connection is closed. Keep it above the idle time of any proxy in front.")
    response_store_bytes: int = _setting(Topic.GATEWAY, _integer(0, 2**53), 256 * 2**20, effect=Effect.NONE,
        doc="Bytes that each gateway keeps of earlier responses, for `previous_response_id`. 0 turns the store off.")
    # fmt: on

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "GatewaySettings":
        values: dict[str, Any] = json.loads(text)
        values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
        return cls(**values)


def _table_of(declared: type) -> dict[str, Setting]:
    return {
        field.name: Setting(field.name, default=field.default, **{"key": field.name, **field.metadata})
        for field in dataclasses.fields(declared)
    }


SETTINGS, GATEWAY_SETTINGS = _table_of(Settings), _table_of(GatewaySettings)
ALL_SETTINGS = SETTINGS | GATEWAY_SETTINGS
GATEWAY_DEFAULTS = GatewaySettings()
