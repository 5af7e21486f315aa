"""`eightfold serve`."""

from eightfold.cli.flags import with_engine_flags, with_server_flags
from eightfold.config.engine_options import EngineOptions
from eightfold.server.options import ServerOptions


@with_engine_flags()
@with_server_flags
def serve(options: EngineOptions, server: ServerOptions) -> None:
    """Serve a model over HTTP with OpenAI's API, in place of `vllm serve`.

    --config FILE reads flags from a YAML file. Those on the command line win.
    """
    from eightfold.server.run import run

    options.hf_overrides = server.hf_overrides | options.hf_overrides
    run(options, server)
