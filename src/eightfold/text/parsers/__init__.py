"""Splits a growing output into reasoning, content and tool calls.

`formats.py` describes each family's markers in the terms of `layout.py`. One parser, in `parser.py`, reads
them all. Its result depends only on the text, never on how the text arrives in pieces. So a stream adds up
to the unstreamed response.
"""
