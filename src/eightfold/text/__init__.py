"""Between text and tokens. `prepare` makes a prompt; the detokenizer and the parsers read the output."""
