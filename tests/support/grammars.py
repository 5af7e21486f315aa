"""Runs a content rule on a vocabulary of single bytes, with no model."""

from llguidance import LLMatcher, LLTokenizer

_BYTES = LLTokenizer("byte")


def matcher_of(rule):
    grammar = LLMatcher.grammar_from_lark(f'%llguidance {{"no_forcing": true}}\nstart: {rule}\n')
    matcher = LLMatcher(_BYTES, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()[:1000]
    return matcher


def accepts(matcher, text):
    matcher = matcher.deep_copy()
    return all(map(matcher.consume_token, text.encode())) and matcher.is_accepting()


def sample(matcher, rng, max_bytes=600):
    """A random text of the grammar, or None if it grew too long. Fails at a dead end."""
    matcher = matcher.deep_copy()
    text = bytearray()
    hurry = rng.choice([0.05, 0.2, 0.5])
    while len(text) < max_bytes:
        if matcher.is_stopped() or (matcher.is_accepting() and rng.random() < hurry):
            assert not matcher.is_error(), (text, matcher.get_error()[:300])
            return text.decode()
        bias = matcher.compute_logit_bias()
        assert not matcher.is_error(), (text, matcher.get_error()[:300])
        allowed = [byte for byte in range(255) if bias[byte]]
        if not allowed:
            assert matcher.is_accepting(), text
            return text.decode()
        if rng.random() < hurry + len(text) / max_bytes:
            likely = [byte for byte in allowed if byte in b'"]},@']
        else:  # few letters, so that keys and values collide with those of the schema
            favourites = rng.choice([b"abc019.-", range(128), range(255)])
            likely = [byte for byte in allowed if byte in favourites]
        text.append(rng.choice(likely or allowed))
        matcher.consume_token(text[-1])
    return None
