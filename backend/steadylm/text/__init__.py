"""Everything between text and tokens: the tokenizer, chat templates, the detokenizer, grammars and tool parsers."""
