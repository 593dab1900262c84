"""Two small tasks for lm-evaluation-harness. They exercise a server, and are no measure of a model."""

import json
from pathlib import Path

CHOOSING, GENERATING = "steadylm_choice", "steadylm_generate"

_DIARY = " ".join(f"On day {day} the ferry carried {day * 37 % 90 + 10} people to the island." for day in range(1, 41))
"""Longer than one step of 512 tokens."""

_QUESTIONS = (  # each with its choices, the right one first; some are worded as the model would, to be greedy
    ("What is the capital of France?", "The capital of France is Paris", "The capital of France is Rome", "Oslo"),
    ("How many legs does a spider have?", "A spider has 8 legs", "A spider has 6 legs", "12"),
    ("Which planet is nearest to the Sun?", "Mercury", "Neptune", "The Moon"),
    ("What do bees make?", "Honey", "Wool", "Glass"),
    ("What does ice become when it melts?", "Water", "Sand", "A small cloud of smoke"),
    ("What is 7 + 5?", "12", "13", "75"),
    ("Which animal barks?", "A dog", "A cat", "A goldfish"),
    ("What colour is a ripe banana?", "Yellow", "Blue", "Purple"),
    ("Which day follows Monday?", "Tuesday", "Sunday", "Friday"),
    ("Why do people carry umbrellas?", "To stay dry in the rain.", "To cook rice.", "To hear better."),
    ("Which is the largest ocean?", "The largest ocean is the Pacific", "The Arctic Ocean", "The Indian Ocean"),
    ("What does this print?\n\tprint(2 * 3)", "6", "23", "2 * 3"),
    ("Quelle saison vient après l'été ?", "L'automne", "Le déjeuner", "Noël"),
    ("Welche Stadt liegt in der Schweiz?", "Zürich", "Köln", "Düsseldorf"),
    ("日本の首都はどこですか。", "東京", "大阪", "札幌"),
    ("Какого цвета снег?", "Белый", "Зелёный", "Синий"),
    ("What does سلام mean?", "Peace", "Bread", "مدرسة"),
    ("Which of 🍎, 🚗 and 🎻 is a fruit?", "🍎", "🍎🚗", "🎻"),
    (f"{_DIARY} Where does the ferry go?", "To the island", "To the airport", "To São Paulo"),
    (f"{_DIARY} How many people did it carry on day 1?", "On day 1 the ferry carried 47", "84", "Nobody at all"),
)
NUM_QUESTIONS = len(_QUESTIONS)

_KINDS: dict[str, dict[str, object]] = {
    CHOOSING: {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
    GENERATING: {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["\n\n", "Question:", "."], "max_gen_toks": 16, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder: Path) -> None:
    data = folder / "questions.json"
    data.write_text(json.dumps([{"question": question, "choices": choices} for question, *choices in _QUESTIONS]))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "doc_to_text": "Question: {{question}}\nAnswer:",
    }
    for name, kind in _KINDS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **kind}))
