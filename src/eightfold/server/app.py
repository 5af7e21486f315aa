"""The routes."""

from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

import eightfold
from eightfold.errors import RequestError
from eightfold.server import protocol
from eightfold.server.answer import Answer, Json, Queue, Writer, error_response, json_response
from eightfold.server.chat import ChatWriter
from eightfold.server.completions import CompletionWriter
from eightfold.server.engine_client import EngineClient
from eightfold.server.guard import Guard
from eightfold.server.metrics import Metrics
from eightfold.server.refusals import Refusal
from eightfold.server.served import Served

_BULKY_BYTES = 256 * 1024


def make_app(served: Served, engine: EngineClient, metrics: Metrics) -> FastAPI:
    options, queue = served.options, Queue(served.options.max_num_queued_reqs)
    app = FastAPI(openapi_url=None, root_path=options.root_path)
    app.add_middleware(Guard, options=options)
    if options.allowed_origins:  # outside the guard, as a browser asks for leave without the key
        origins = options.allowed_origins
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    for kind in (Refusal, RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)

    def answer(raw: bytes, kind: type[protocol.Generation], writer: type[Writer]) -> Response:
        served.adapter(body := kind.parse(raw))
        return Answer(engine, queue, served, body, writer, bulky=len(raw) > _BULKY_BYTES)

    async def convert(work: Callable[[Served, bytes], Response], raw: bytes) -> Response:
        with queue.hold(1):
            return await served.off_the_loop(work, served, raw, bulky=len(raw) > _BULKY_BYTES)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return answer(await request.body(), protocol.Completion, CompletionWriter)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return answer(await request.body(), protocol.Chat, ChatWriter)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await convert(_tokenize, await request.body())

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await convert(_detokenize, await request.body())

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(_cards(served).values())})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        served.adapter(protocol.Body(model=name))
        return json_response(_cards(served)[name or served.names[0]])

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        engine.require_alive()
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": eightfold.__version__})

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/plan")
    async def plan() -> Response:
        return json_response(served.engine.plan)

    return app


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # an unknown route or method
        error = Refusal(error.status_code, error.detail)
    return error_response(error)


def _cards(served: Served) -> dict[str, Json]:
    common = {"object": "model", "created": served.created, "owned_by": "eightfold"}
    common["max_model_len"] = served.engine.context
    cards = {name: {"id": name, **common, "root": served.root, "parent": None} for name in served.names}
    for name, adapter in served.options.adapters.items():
        cards[name] = {"id": name, **common, "root": str(adapter.lora_path), "parent": served.names[0]}
    return cards


def _tokenize(served: Served, raw: bytes) -> Response:
    body = protocol.Tokenize.parse(raw)
    served.adapter(body)
    if (body.prompt is None) == (not body.messages):
        raise Refusal(400, "Give either prompt or messages.")
    text = served.render(body) if body.prompt is None else body.prompt
    special = body.add_special_tokens if "add_special_tokens" in body.model_fields_set else not body.messages
    tokens = served.encode(text, special, whole=True)
    names = served.tokenizer.backend.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    context = served.engine.context
    return json_response(
        {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": names}
    )


def _detokenize(served: Served, raw: bytes) -> Response:
    body = protocol.Detokenize.parse(raw)
    served.adapter(body)
    served.require_known(body.tokens, "tokens")
    return json_response({"prompt": served.tokenizer.decode(body.tokens)})
