"""The ways to use the engine from Python: `LLM` in this process, and `EngineClient` in another."""
