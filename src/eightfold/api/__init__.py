"""The Python API: `LLM` and `LLMEngine` in this process, and `AsyncLLM` in another."""
