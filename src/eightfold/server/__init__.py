"""The HTTP server, with OpenAI's APIs, vLLM's additions to them, and Anthropic's.

A generating route has two parts: a `read_*` function turns the body into a submission, and a writer turns the
engine's deltas into JSON.
"""
