"""Runs block-FP8 checkpoints in Transformers on Eightfold's kernels. Only `enable` is public."""

from eightfold.console import notice
from eightfold.errors import EightfoldError, one_line

__all__ = ["enable"]

# It relies on how Transformers loads a model, which is not a stable interface.
_OLDEST = (5, 8)
_NEWEST_TESTED = (5, 27)


def enable() -> None:
    """From now on, `from_pretrained` keeps a block-FP8 checkpoint's weights in FP8, on Eightfold's kernels.

    Other checkpoints load as before. A second call does nothing.
    """
    from transformers import __version__ as version

    release = tuple(map(int, version.split(".")[:2]))
    supported = "Eightfold's integration is tested on Transformers {}.{} to {}.{}".format(
        *_OLDEST, *_NEWEST_TESTED
    )
    if release < _OLDEST or release[0] > _NEWEST_TESTED[0]:
        raise EightfoldError(f"{supported}, and cannot serve {version}.")
    try:
        from eightfold.integrations.transformers.quantizer import install

        install()
    except (ImportError, AttributeError) as error:
        raise EightfoldError(f"{supported}, and cannot serve {version}: {one_line(error)}") from error
    if release > _NEWEST_TESTED:
        notice(f"{supported}, and this is {version}.")
