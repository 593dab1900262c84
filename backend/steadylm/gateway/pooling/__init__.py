"""The embeddings, rerank and score APIs.

`embeddings.py` and `scoring.py` turn a body into the rows of a pooling model, and its result into a response.
`client.py` sends the rows, as one call to Triton for each request.
"""
