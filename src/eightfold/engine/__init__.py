"""The engine: requests in, tokens out."""

from eightfold.aliases import lazy_getattr

__getattr__ = lazy_getattr(__name__, [])  # for vLLM's paths, such as `engine.arg_utils`
