"""Engine options, sampling parameters and vLLM's compatibility classes. None of them imports torch."""
