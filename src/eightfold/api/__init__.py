"""The ways to use the engine from Python: `LLM` in this process, and `AsyncLLM` in a process of its own."""
