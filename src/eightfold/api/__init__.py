"""The ways to use the engine from Python: `LLM`, and an engine in a process of its own."""
