"""The HTTP server, with OpenAI's API and vLLM's additions to it."""
