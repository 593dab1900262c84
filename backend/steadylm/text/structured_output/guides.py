"""Translates a regex, a choice, or a GBNF or Lark grammar into llguidance's Lark."""

import json

from llguidance import grammar_from


def guide_to_lark(kind: str, text: str) -> str:
    """Raises ValueError."""
    match kind:
        case "regex":
            return str(json.loads(grammar_from("regex", text))["grammars"][0]["lark_grammar"])
        case "choice":
            choices = json.loads(text)
            if not (isinstance(choices, list) and choices and all(isinstance(each, str) for each in choices)):
                raise ValueError("it must be a JSON list of at least one string")
            # As a single terminal, any number of choices costs the parser one item.
            return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, choices))}"
        case "ebnf_grammar":
            return grammar_from("ebnf", text)
    raise ValueError(f"{kind} is not a type of guide")
