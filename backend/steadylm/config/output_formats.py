"""The values of the settings `tool_parser` and `reasoning_parser`, besides `auto`."""

TOOL_FORMAT_NAMES = ("hermes", "llama3", "mistral", "deepseek")
REASONING_FORMAT_NAMES = ("think", "none")

PARSER_NAME_RULES = (
    ("tool_parser", "qwen3", "hermes", ""),
    ("tool_parser", "deepseek_v3 deepseek_v31", "deepseek", ""),
    (
        "tool_parser",
        "qwen3_coder deepseek_v32 deepseek_v4 gemma4 glm4 glm47 kimi_k2 kimi_k3 minimax_m2 minimax_m3 poolside_v1",
        None,
        "steadylm does not read that format; `required` and named tool calls work without it",
    ),
    ("reasoning_parser", "deepseek-r1 qwen3 qwen3_5 minimax_m2 minimax_m2_append_think", "think", ""),
    (
        "reasoning_parser",
        "nano-v3 nemotron-v3 deepseek_v4 kimi_k2 kimi_k25 k-exaone laguna poolside_v1",
        "think",
        "`think` is used, which goes by `<think>` tags alone",
    ),
    ("reasoning_parser", "gemma4 kimi_k3 minimax_m3", None, "steadylm reads only `<think>` tags"),
)
"""Other servers' names, as the fields of a `ValueRule`: the setting, their names, ours or None, and a notice."""
