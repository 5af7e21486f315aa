"""The routes."""

import time
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

import eightfold
from eightfold.api.engine_client import EngineClient, EngineStoppedError, ReplicaLostError
from eightfold.errors import RequestError
from eightfold.server.adapters import AdapterUpdates, LoadAdapterBody, UnloadAdapterBody
from eightfold.server.admission import EngineQuotas, TokenizerThreads
from eightfold.server.anthropic.messages import count_tokens, read_messages
from eightfold.server.anthropic.messages_body import CountTokensBody, MessagesBody
from eightfold.server.errors import APIError
from eightfold.server.json_reply import Sender, error_response, json_response
from eightfold.server.metrics import ServerMetrics, scrape
from eightfold.server.middleware import RequestGuard
from eightfold.server.openai.chat import read_chat
from eightfold.server.openai.completions import read_completion
from eightfold.server.openai.responses import read_responses
from eightfold.server.openai.responses_body import ResponsesBody
from eightfold.server.protocol import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from eightfold.server.request_id import current_request_id
from eightfold.server.response import GenerationResponse, ServerState
from eightfold.server.served_model import ServedModel
from eightfold.server.tokenize import TokenizerResponse, detokenize, tokenize

BodyT = TypeVar("BodyT", bound=Body)
Result = TypeVar("Result")


def make_app(model: ServedModel, llm: EngineClient, metrics: ServerMetrics) -> FastAPI:
    options = model.options
    state = ServerState(llm, metrics, EngineQuotas(options.max_num_queued_reqs), Sender())
    tokenizer_threads = TokenizerThreads()
    app = FastAPI(openapi_url=None, root_path=options.root_path)
    app.add_middleware(RequestGuard, options=options)
    if options.allowed_origins:  # outside the guard, because a browser's preflight request has no key
        origins = options.allowed_origins
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    for kind in (APIError, RequestError, EngineStoppedError, ReplicaLostError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle_error)

    async def read(
        request: Request, body_type: type[BodyT], reader: Callable[[ServedModel, BodyT], Result]
    ) -> Result:
        """Parses the body and calls `reader` in a thread, because that work grows with the body's size."""
        request_id = current_request_id.get()

        def work(raw: bytes) -> Result:
            body = body_type.parse(raw)
            if request_id:
                request_id.offer(body.request_id)
                body.request_id = request_id.text
            model.check_name(body.model)
            try:
                return reader(model, body)
            except RecursionError:
                raise APIError(400, "The body is nested too deeply.") from None

        with closing(request.scope["upload"]) as upload, state.quotas.completions.hold(1):
            return await tokenizer_threads.run(work, upload)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        arrived = time.monotonic()
        return GenerationResponse(state, await read(request, CompletionBody, read_completion), arrived)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        arrived = time.monotonic()
        return GenerationResponse(state, await read(request, ChatBody, read_chat), arrived)

    @app.post("/v1/responses")
    async def responses(request: Request) -> Response:
        arrived = time.monotonic()
        result = await read(request, ResponsesBody, read_responses)
        return result if isinstance(result, Response) else GenerationResponse(state, result, arrived)

    @app.post("/v1/messages")
    async def messages(request: Request) -> Response:
        arrived = time.monotonic()
        return GenerationResponse(state, await read(request, MessagesBody, read_messages), arrived)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens_route(request: Request) -> Response:
        return json_response(await read(request, CountTokensBody, count_tokens))

    @app.post("/tokenize")
    async def tokenize_route(request: Request) -> Response:
        return TokenizerResponse(state, await read(request, TokenizeBody, tokenize))

    @app.post("/detokenize")
    async def detokenize_route(request: Request) -> Response:
        return TokenizerResponse(state, await read(request, DetokenizeBody, detokenize))

    if options.allow_adapter_updates:
        updates = AdapterUpdates(model, llm)

        @app.post("/v1/load_lora_adapter")
        async def load_adapter(request: Request) -> Response:
            body = await read(request, LoadAdapterBody, lambda _, body: body)
            with state.quotas.completions.hold(1):
                return Response(await updates.load(body), media_type="text/plain")

        @app.post("/v1/unload_lora_adapter")
        async def unload_adapter(request: Request) -> Response:
            body = await read(request, UnloadAdapterBody, lambda _, body: body)
            with state.quotas.completions.hold(1):
                return Response(await updates.unload(body), media_type="text/plain")

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(model.cards().values())})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        model.check_name(name)
        return json_response(model.cards()[name or model.names[0]])

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        llm.require_alive()
        replicas = [{"state": replica.state, "restarts": replica.restarts} for replica in llm.replicas]
        all_serve = all(replica.state == "serving" for replica in llm.replicas)
        return json_response({"status": "ok" if all_serve else "degraded", "replicas": replicas})

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": eightfold.__version__})

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(scrape(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/plan")
    async def plan() -> Response:
        return json_response(model.plan)

    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # an unknown route or method
        error = APIError(error.status_code, error.detail)
    return error_response(error, request.scope["path"])
