"""The speed targets against OpenVINO GenAI and llama.cpp, and the command that measures them."""
