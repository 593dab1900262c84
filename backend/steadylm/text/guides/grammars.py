"""The gate that every guide passes before an engine sees it."""

import json
from typing import NamedTuple

from steadylm.core.cache import Cache
from steadylm.core.errors import RequestError, Status
from steadylm.core.sandbox import Job, Sandbox
from steadylm.text.guides.lexicon import CODEC, Lexicon

_MAX_REMEMBERED = 256


class Guide(NamedTuple):
    kind: str
    text: str


class _Verdict(NamedTuple):
    grammar: str = ""
    refusal: str = ""


class Grammars:
    """Safe to use from several threads."""

    def __init__(self, lexicon: Lexicon) -> None:
        self._sandbox = Sandbox(_translator, CODEC.encode(lexicon).decode())
        self._verdicts: Cache[_Verdict] = Cache(_MAX_REMEMBERED)

    def knows(self, guide: Guide) -> bool:
        return self._verdicts.get(guide) is not None

    def of(self, guide: Guide) -> str:
        """Raises RequestError. It blocks for a guide that is not known."""
        grammar, refusal = self._verdicts.get(guide) or self._verdicts.put(guide, self._judge(guide))
        if refusal:
            raise RequestError(refusal)
        return grammar

    def close(self) -> None:
        self._sandbox.close()

    def _judge(self, guide: Guide) -> _Verdict:
        try:
            return _Verdict(grammar=self._sandbox.run(json.dumps(guide), "guided_decoding_guide"))
        except RequestError as error:
            if error.status is not Status.INVALID_ARG:
                raise
            return _Verdict(refusal=str(error))


def _translator(lexicon: str) -> Job:
    from steadylm.text.guides.matching import Compiler
    from steadylm.text.guides.translation import translate

    compiler = Compiler(CODEC.decode(lexicon.encode()), max_compiled=0)
    return lambda guide: translate(compiler, *json.loads(guide))
