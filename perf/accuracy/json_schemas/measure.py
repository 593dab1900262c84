"""Prepares each schema and checks each output in a sandbox, under the server's limits."""

import contextlib
import json
import random
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from llguidance import LLTokenizer

from perf.accuracy.json_schemas.walks import Walker, is_valid
from steadylm.protocol.errors import RequestError
from steadylm.protocol.grammar import Grammar
from steadylm.text.sandbox import Sandbox, SandboxJob, SandboxUnavailableError
from steadylm.text.structured_output import TokenizerInfo
from steadylm.text.structured_output.grammar import build_grammar
from steadylm.text.structured_output.json_schema.check import find_mismatch
from steadylm.text.structured_output.json_schema.prepare import prepare_schema
from steadylm.text.structured_output.matcher import GrammarCompiler

UNREPORTED = "outputs invalid and not reported"


def measure(files: Iterable[Path], tokenizer_info: TokenizerInfo, num_walks: int, seed: int) -> Counter[str]:
    """Count the outcomes, and print each one that calls for a look."""
    tokenizer = LLTokenizer(tokenizer_info.tokenizer_json)
    walker = Walker([tokenizer.decode_bytes([token]) for token in range(tokenizer.vocab_size)])
    compiler, counts = GrammarCompiler(tokenizer_info, max_compiled=1), Counter[str]({UNREPORTED: 0})

    def note(outcome: str, file: Path, detail: object) -> None:
        counts[outcome] += 1
        print(f"{outcome}: {file.parent.name}/{file.name}: {ascii(detail)[:300]}", flush=True)

    setup = json.dumps([tokenizer_info.tokenizer_json, tokenizer_info.num_tokens, tokenizer_info.eos_token_ids])
    with contextlib.closing(Sandbox(_job, setup)) as sandbox:
        for file in files:
            schema = json.loads(file.read_text())
            try:
                lark = sandbox.run(json.dumps(["build", schema]), "schema")
            except SandboxUnavailableError:
                raise
            except RequestError as error:
                note("schemas refused", file, str(error))
                continue
            unenforced, is_rewritten = json.loads(sandbox.run(json.dumps(["describe", schema]), "schema"))
            counts["schemas rewritten" if is_rewritten else "schemas taken as they are"] += 1
            counts["schemas enforced in part" if unenforced else "schemas enforced in full"] += 1
            rng = random.Random(f"{seed} {file.name}")
            for _ in range(num_walks):
                matcher = compiler.create_matcher(Grammar(lark, has_schema=True))
                if (output := walker.walk(matcher, schema, rng)) is None:
                    if matcher.error:
                        note("outputs ended by the parser's limits", file, matcher.error)
                    elif matcher.allowed_tokens()[0].any():
                        counts["outputs unfinished"] += 1
                    else:
                        note("outputs at a dead end", file, unenforced)
                    continue
                mismatch = sandbox.run(json.dumps(["check", schema, output]), "output")
                try:
                    valid = is_valid(schema, output)
                except Exception as error:  # such as a pattern that Python's `re` lacks
                    note("outputs that the second validator cannot judge", file, error)
                    continue
                if valid and not mismatch:
                    counts["outputs valid"] += 1
                elif valid:
                    note("outputs reported, but valid by the second validator", file, mismatch)
                elif not mismatch:
                    note(UNREPORTED, file, output)
                elif unenforced:
                    counts["outputs invalid and reported"] += 1
                else:
                    note("outputs invalid and reported, though all keywords were enforced", file, mismatch)
    return counts


def _job(tokenizer_info: str) -> SandboxJob[str]:
    tokenizer_json, num_tokens, eos_token_ids = json.loads(tokenizer_info)
    compiler = GrammarCompiler(TokenizerInfo(tokenizer_json, num_tokens, tuple(eos_token_ids)), max_compiled=0)

    def job(argument: str) -> str:
        task, schema, *output = json.loads(argument)
        if task == "build":
            return build_grammar(compiler, "json_schema", json.dumps(schema)).lark
        if task == "describe":  # a job of its own, so that it does not count against the server's limit
            prepared = prepare_schema(schema, strict=False)
            return json.dumps([prepared.unenforced, prepared.is_rewritten])
        return find_mismatch(schema, *output) or ""

    return job
