"""OpenAI's routes.

A generating route has two parts: a `read_*` function turns the body into a submission, and a writer turns the
engine's deltas into JSON.
"""
