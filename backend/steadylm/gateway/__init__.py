"""The OpenAI API, as a thin asynchronous gRPC client of the ensemble. It has no tokenizer and no settings.
`app` has the routes; `completions`, `chat` and `responses` each put one API's requests and answers into shape."""
