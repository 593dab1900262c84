"""Vision towers, which turn an image into the embeddings of its placeholder tokens.

A tower is built apart from the language model, from its own tensors, so a model can be served without it.
"""
