"""The values of the settings `tool_parser` and `reasoning_parser`, besides `auto`.

`text/tool_parsers/formats.py` describes the format that each name stands for.
"""

TOOL_FORMAT_NAMES = (
    *("hermes", "llama3", "mistral", "deepseek", "deepseek_v32", "deepseek_v4", "qwen3_xml", "seed_oss", "glm"),
    *("minimax_m2", "kimi_k2", "harmony", "gemma4", "functiongemma", "pythonic", "lfm2", "function_tag", "granite"),
    *("cohere", "command_r", "apertus", "apriel", "gigachat3", "firefunction"),
)
REASONING_FORMAT_NAMES = ("think", "mistral", "harmony", "gemma4", "seed_oss", "cohere", "apertus", "apriel", "none")

PARSER_NAME_RULES = (
    ("tool_parser", "qwen3 granite4", "hermes", ""),
    ("tool_parser", "llama3_json llama4_json", "llama3", ""),
    ("tool_parser", "deepseek_v3 deepseek_v31", "deepseek", ""),
    ("tool_parser", "qwen3_coder mimo step3p5", "qwen3_xml", ""),
    ("tool_parser", "glm4 glm45 glm47", "glm", ""),
    ("tool_parser", "openai", "harmony", ""),
    ("tool_parser", "llama4_pythonic", "pythonic", ""),
    ("tool_parser", "cohere_command3 cohere_command4", "cohere", ""),
    (
        "tool_parser",
        "kimi_k3 minimax_m3 poolside_v1 ernie45 granite-20b-fc hunyuan_a13b hy_v3 inkling internlm jamba longcat "
        "minicpm5 olmo3 phi4_mini_json solar_open2 step3 xlam",
        None,
        "steadylm has no such parser; `auto` tries the others, and `required` and named tool calls work without one",
    ),
    (
        "reasoning_parser",
        "deepseek-r1 deepseek_r1 deepseek_v3 qwen3 qwen3_5 glm45 glm47 mimo minimax_m2 minimax_m2_append_think",
        "think",
        "",
    ),
    (
        "reasoning_parser",
        "nano-v3 nemotron-v3 nemotron_v3 deepseek_v4 kimi_k2 kimi_k25 k-exaone laguna poolside_v1 ernie45 holo2 olmo3 "
        "step3 step3p5",
        "think",
        "`think` is used, which goes by `<think>` tags alone",
    ),
    ("reasoning_parser", "openai_gptoss", "harmony", ""),
    ("reasoning_parser", "cohere_command3 cohere_command4", "cohere", ""),
    (
        "reasoning_parser",
        "kimi_k3 minimax_m3 granite hunyuan_a13b hy_v3 inkling solar_open2",
        None,
        "steadylm has no such parser; `auto` tries the others",
    ),
)
"""vLLM's and TensorRT-LLM's names, as `ValueRule`'s fields: the setting, their names, ours or None, and a notice."""
