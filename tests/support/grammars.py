"""Walks a grammar's masks, along a given text or at random."""


class GrammarTester:
    def __init__(self, compiler, backend):
        """`backend` is a tokenizer with a token for each byte, as `sentencepiece_tokenizer` builds it."""
        self.compiler, self.token = compiler, backend.token_to_id
        self._added = {token.content: index for index, token in backend.get_added_tokens_decoder().items()}
        self._bytes = {index: text.replace("▁", " ").encode() for text, index in backend.get_vocab().items()}
        self._bytes |= {self.token(f"<0x{byte:02X}>"): bytes([byte]) for byte in range(256)}

    def encode_bytes(self, data):
        return [self.token(f"<0x{byte:02X}>") for byte in data]

    def encode(self, text):
        """Each added token that the text spells, and single bytes between them."""
        tokens = []
        while text:
            piece = next(filter(text.startswith, self._added), text[0])
            tokens += [self._added[piece]] if piece in self._added else self.encode_bytes(piece.encode())
            text = text.removeprefix(piece)
        return tokens

    def decode(self, tokens):
        return b"".join(self._bytes[token] for token in tokens).decode()

    def allows(self, grammar, text, byte_by_byte=False):
        matcher = self.compiler.create_matcher(grammar)
        for token in self.encode_bytes(text.encode()) if byte_by_byte else self.encode(text):
            if not matcher.allowed_tokens()[0][token]:
                assert not matcher.error
                return False
            matcher.consume([token])
        return matcher.allowed_tokens()[1]

    def random_output(self, grammar, generator):
        matcher, output = self.compiler.create_matcher(grammar), []
        while True:
            allowed, may_end = matcher.allowed_tokens()
            if may_end and (not allowed.any() or generator.random() < 0.5):
                return self.decode(output)
            output.append(generator.choice(allowed.nonzero()[0].tolist()))
            matcher.consume(output[-1:])
