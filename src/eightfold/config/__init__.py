"""Engine options, sampling parameters and vLLM's compatibility classes. None of them imports torch."""

from eightfold import aliases

__getattr__ = aliases.lazy_getattr(__name__, aliases.PATHS["config"].split())
