"""Tool calls and reasoning in a model's output.

`formats` describes each model family's markup as data, in the terms of `syntax`. One streaming parser
(`output_scanner`) and one writer (`writer`) serve them all. `detection` finds out which format a model uses.
"""
