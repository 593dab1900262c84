"""Scores token ids with llama.cpp's C library.

`llama-perplexity` tokenizes for itself and scores only the second half of each chunk, so its figure is not ours.
"""

import contextlib
import ctypes
import math
import sys
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int8, c_int32, c_void_p
from pathlib import Path

import numpy as np

from steadylm.system.errors import SetupError
from steadylm.system.host import allowed_cores

_ERROR_LEVEL = 4


class _Params(ctypes.Structure):
    """Holds `llama_model_params` or `llama_context_params`, whose fields change between releases.

    Both are only taken from the library and handed back, so any buffer that is large enough will do.
    """

    _fields_ = (("opaque", ctypes.c_uint64 * 128),)


class _Batch(ctypes.Structure):
    """`llama_batch`. With null positions and sequence ids, the tokens continue sequence 0."""

    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        ("embd", c_void_p),
        ("pos", c_void_p),
        ("n_seq_id", c_void_p),
        ("seq_id", c_void_p),
        ("logits", POINTER(c_int8)),
    )


_LogCallback = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
_SIGNATURES = {
    "llama_log_set": (None, [_LogCallback, c_void_p]),
    "llama_backend_init": (None, []),
    "llama_model_default_params": (_Params, []),
    "llama_model_load_from_file": (c_void_p, [c_char_p, _Params]),
    "llama_model_get_vocab": (c_void_p, [c_void_p]),
    "llama_vocab_n_tokens": (c_int32, [c_void_p]),
    "llama_model_free": (None, [c_void_p]),
    "llama_context_default_params": (_Params, []),
    "llama_init_from_model": (c_void_p, [c_void_p, _Params]),
    "llama_set_n_threads": (None, [c_void_p, c_int32, c_int32]),
    "llama_get_memory": (c_void_p, [c_void_p]),
    "llama_memory_clear": (None, [c_void_p, c_bool]),
    "llama_decode": (c_int32, [c_void_p, _Batch]),
    "llama_get_logits": (POINTER(c_float), [c_void_p]),
    "llama_free": (None, [c_void_p]),
}


def perplexity(library: Path, gguf: Path, texts: Sequence[Sequence[int]]) -> float:
    """Of every token but each text's first. A text may fill llama.cpp's default context, of 512 tokens."""
    llama, logprobs = _open(library), list[float]()
    with contextlib.ExitStack() as stack:
        if not (model := llama.llama_model_load_from_file(bytes(gguf), llama.llama_model_default_params())):
            raise SetupError(f"llama.cpp could not load {gguf}; its reason is above.")
        stack.callback(llama.llama_model_free, model)
        if not (context := llama.llama_init_from_model(model, llama.llama_context_default_params())):
            raise SetupError(f"llama.cpp could not make a context for {gguf}; its reason is above.")
        stack.callback(llama.llama_free, context)
        llama.llama_set_n_threads(context, allowed_cores(), allowed_cores())
        vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        for ids in texts:
            count = len(ids) - 1
            batch = _Batch(count, (c_int32 * count)(*ids[:-1]), logits=(c_int8 * count)(*[1] * count))
            llama.llama_memory_clear(llama.llama_get_memory(context), False)
            if status := llama.llama_decode(context, batch):
                raise SetupError(f"llama_decode returned {status} for {count} tokens; its reason is above.")
            logits = np.ctypeslib.as_array(llama.llama_get_logits(context), (count, vocab_size))
            for row, token in zip(logits, ids[1:], strict=True):
                shifted = row - row.max()
                logprobs.append(float(shifted[token]) - math.log(np.exp(shifted).sum()))
    return math.exp(-sum(logprobs) / len(logprobs))


def _open(library: Path) -> ctypes.CDLL:
    llama = ctypes.CDLL(str(library))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(llama, name)
        function.restype, function.argtypes = result, arguments
    llama.llama_log_set(_LOG_CALLBACK, None)
    llama.llama_backend_init()
    return llama


def _print_errors(level: int, text: bytes, _user_data: int | None) -> None:
    if level == _ERROR_LEVEL:
        sys.stderr.write(text.decode(errors="replace"))


_LOG_CALLBACK = _LogCallback(_print_errors)  # it must live as long as the library
