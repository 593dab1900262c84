"""Compares a running server's tokens and logprobs with those of transformers."""

import json
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from tests.support.server import Server

PROMPTS = ("The capital of France is", "def fibonacci(n):\n    if n <  2:\n", "Tokyo (東京) 🙂 is a city that " * 12)
TOLERANCE = 1e-3
_CHAT = [{"role": "user", "content": "Name three rivers."}]


@dataclass(frozen=True)
class Comparison:
    ours: list[str]
    theirs: list[str]
    largest_difference: float
    """The largest difference between the server's logprob of a chosen token and that of transformers."""

    @property
    def holds(self) -> bool:
        return self.ours == self.theirs and self.largest_difference < TOLERANCE


def compare_with_transformers(server: Server, folder: Path, max_tokens: int) -> Comparison:
    """Compares greedy completions, and also a chat if the model has a chat template."""
    library: Any = transformers
    tokenizer = library.AutoTokenizer.from_pretrained(folder)
    model = library.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    fields = {"max_tokens": max_tokens, "temperature": 0}
    cases = []
    for prompt in PROMPTS:
        choice = _post(server, "completions", fields | {"prompt": prompt, "logprobs": 0})
        cases.append((tokenizer(prompt, return_tensors="pt"), choice["text"], choice["logprobs"]["token_logprobs"]))
    if tokenizer.chat_template:
        choice = _post(server, "chat/completions", fields | {"messages": _CHAT, "logprobs": True})
        inputs = tokenizer.apply_chat_template(_CHAT, add_generation_prompt=True, return_tensors="pt")
        cases.append(
            (inputs, choice["message"]["content"], [each["logprob"] for each in choice["logprobs"]["content"]])
        )

    theirs, differences = [], []
    for inputs, _, log_probs in cases:
        output = model.generate(
            **inputs, max_new_tokens=max_tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        theirs.append(tokenizer.decode(output.sequences[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
        expected = torch.cat(output.logits).log_softmax(1).amax(1).tolist()
        differences += [abs(a - b) for a, b in zip(log_probs, expected, strict=False)]  # an end token may have none
    return Comparison([text for _, text, _ in cases], theirs, max(differences))


def _post(server: Server, route: str, body: dict[str, Any]) -> Any:
    with urllib.request.urlopen(f"{server.openai_url}/{route}", json.dumps(body).encode(), timeout=300) as response:
        return json.load(response)["choices"][0]
