"""JSON schemas: a grammar enforces what it can of one, and the finished output is checked against all of it.

There are two entry points, which both run in a sandbox:

- `prepare.py` turns a client's schema into one that llguidance takes, before generation.
- `check.py` validates the finished output, with the `jsonschema_rs` library.

Both use these:

- `normal_form.py` reads a schema of any draft into one form, and resolves its references.
- `ecma_regex.py` parses a `pattern`, which is in JavaScript's dialect.
- `native.py` asks llguidance whether it takes a schema or a pattern.

The rest runs only for a schema that llguidance refuses as it is, which is about one real schema in ten:

- `rewriter.py` replaces each keyword that llguidance lacks by an equivalent, or leaves it out. Start there.
- `negation.py` writes the opposite of a subschema, for `not`, `if` and `oneOf`.
- `analysis.py` finds which types a subschema allows, and whether two subschemas overlap.
- `subset.py` has the helpers that build and measure a rewritten schema.
- `regex_automaton.py` removes the lookaheads from a pattern.

A "node" is a subschema in normal form. A "place" is a JSON pointer into the client's schema, such as `#/items`.
"""
