"""A model without arithmetic, whose every token depends on all that a sequence's block table points to."""

from steadylm.core.results import NO_TOKEN
from steadylm.scheduling.plan import StepResult

VOCAB_SIZE = 24
END_TOKEN, NAN_TOKEN, DEADLY_TOKEN = 0, VOCAB_SIZE, VOCAB_SIZE + 1
"""The last two come only in prompts: one spoils its own logits, and one kills the engine."""


class Crash(Exception):
    pass


def next_token(request, kv):
    if request.prompt_ids[-1] == NAN_TOKEN:
        return NO_TOKEN
    return hash((tuple(kv), request.sampling.seed, request.sample)) % VOCAB_SIZE


def stored(previous, token):
    """As with real keys and values, a slot's content depends on its token and on all before it."""
    return hash((previous, token))


def run_alone(request, max_seq_len):
    """The output and the finish reason, with no scheduler, blocks or cache."""
    kv, output = [], []
    for token in request.prompt_ids:
        kv.append(stored(kv[-1] if kv else 0, token))
    while len(output) != request.sampling.max_tokens and len(kv) < max_seq_len:
        token = next_token(request, kv)
        if token == NO_TOKEN or token in request.sampling.stop_token_ids:
            return output, "error" if token == NO_TOKEN else "stop"
        output.append(token)
        kv.append(stored(kv[-1], token))
    return output, "length"


class Runner:
    """Keeps the state that the real runner keeps, and learns of it the same way: from the plans alone."""

    def __init__(self, capacity):
        self._size = capacity.block_size
        self._blocks = [[-1] * self._size for _ in range(capacity.num_blocks)]
        self._tables = [[0] * capacity.num_blocks for _ in range(capacity.max_batch_size)]
        self._occupants = [None] * capacity.max_batch_size

    def run(self, plan):
        for admission in plan.admissions:
            self._occupants[admission.row] = admission.request, admission.tokens.tolist()
        for row, index, block in plan.new_blocks.tolist():
            self._tables[row][index] = block
        columns = (plan.rows, plan.starts, plan.starts + plan.counts, plan.sampled)
        entries = list(zip(*(column.tolist() for column in columns), strict=True))
        for row, start, end, _ in entries:
            self._store(row, start, end)
        tokens = [self._sample(row, end) for row, _, end, sampled in entries if sampled]
        return StepResult(tokens, [0.0] * len(tokens))

    def _store(self, row, start, end):
        table, size = self._tables[row], self._size
        content = self._blocks[table[(start - 1) // size]][(start - 1) % size] if start else 0
        for position, token in enumerate(self._occupants[row][1][start:end], start):
            if token == DEADLY_TOKEN:
                raise Crash
            content = self._blocks[table[position // size]][position % size] = stored(content, token)

    def _sample(self, row, length):
        request, tokens = self._occupants[row]
        kv = []
        for block in self._tables[row][: -(-length // self._size)]:
            kv += self._blocks[block]
        token = next_token(request, kv[:length])
        tokens[length:] = [max(token, 0)]
        return token
