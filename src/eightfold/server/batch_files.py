"""OpenAI's batch files: a request on each line of the input, and a result on each line of the output."""

import io
import json
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from eightfold.console import notice
from eightfold.errors import EightfoldError, one_line

Json = dict[str, Any]

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")


class BatchRequest(NamedTuple):
    line: int
    custom_id: str
    url: str
    body: Json


class BadLine(NamedTuple):
    line: int
    custom_id: str | None  # None unless the line has one that no earlier line has
    message: str


def read_requests(path: Path) -> tuple[list[BatchRequest], list[BadLine]]:
    """Lines are numbered from 1, as in an editor. Blank ones are skipped."""
    requests = []
    bad_lines = []
    line_of_id: dict[str, int] = {}
    for number, text in enumerate(_read_lines(path), start=1):
        if not text.strip():
            continue
        custom_id = None
        try:
            entry = _parse_object(text)
            custom_id = _read_unique_id(entry, line_of_id)
            line_of_id[custom_id] = number
            requests.append(_read_request(number, custom_id, entry))
        except EightfoldError as error:
            bad_lines.append(BadLine(number, custom_id, str(error)))
    if not requests:
        first = f" Line {bad_lines[0].line}: {bad_lines[0].message}" if bad_lines else ""
        raise EightfoldError(f"{path} holds no request. Each line must be one whole JSON object.{first}")
    return requests, bad_lines


def _read_lines(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise EightfoldError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise EightfoldError(f"Line {line} of {path} is not {error.encoding}. Save it as UTF-8.") from error
    # `splitlines` would also split at U+2028, which a JSON string may hold.
    return io.StringIO(text, newline=None).readlines()


def _parse_object(text: str) -> Json:
    try:
        entry = json.loads(text.rstrip("\n"))
    except json.JSONDecodeError as error:
        raise EightfoldError(f"It is not valid JSON at column {error.colno}: {error.msg}.") from error
    except (ValueError, RecursionError) as error:
        raise EightfoldError(f"It is not valid JSON: {one_line(error)}.") from error
    if not isinstance(entry, dict):
        raise EightfoldError("It must be a JSON object with custom_id, method, url and body.")
    return entry


def _read_unique_id(entry: Json, line_of_id: dict[str, int]) -> str:
    custom_id = entry.get("custom_id")
    if not isinstance(custom_id, str):
        raise EightfoldError(f"custom_id must be a string, {_describe_wrong_value(entry, 'custom_id')}.")
    if custom_id in line_of_id:
        raise EightfoldError(f"Line {line_of_id[custom_id]} already has the custom_id {custom_id[:80]!r}.")
    return custom_id


def _read_request(line: int, custom_id: str, entry: Json) -> BatchRequest:
    if str(entry.get("method", "POST")).upper() != "POST":
        raise EightfoldError(f"method must be POST, {_describe_wrong_value(entry, 'method')}.")
    if entry.get("url") not in ROUTES:
        raise EightfoldError(
            f"url must be one of {', '.join(ROUTES)}, {_describe_wrong_value(entry, 'url')}."
        )
    if not isinstance(entry.get("body"), dict):
        raise EightfoldError(f"body must be a JSON object, {_describe_wrong_value(entry, 'body')}.")
    return BatchRequest(line, custom_id, entry["url"], entry["body"])


def _describe_wrong_value(entry: Json, key: str) -> str:
    """Ends a sentence such as "body must be a JSON object, ..."."""
    return f"not {json.dumps(entry[key])[:80]}" if key in entry else "but it is missing"


class ResultsFile:
    """Results are written as they come, so that a crash loses none. At the end they are put in order.

    The constructor checks that the file can be written, and changes none of its content.
    """

    def __init__(self, path: Path, requests: list[BatchRequest], resume: bool) -> None:
        self._path = path
        self._results: dict[int, str] = {}  # as JSON, by the line of the input
        with self._reporting_errors():
            self._file: TextIO = path.open("a", encoding="utf-8")
        if resume:
            self._keep_successes({request.custom_id: request.line for request in requests})

    def has_result(self, request: BatchRequest) -> bool:
        return request.line in self._results

    def start(self) -> None:
        """Drops all that the file holds, except the results that a resumed batch keeps."""
        if self._path.is_file():
            with self._reporting_errors():
                if self._results:
                    self._rewrite()
                else:
                    self._file.truncate(0)

    def add_response(self, request: BatchRequest, status: int, body: Json) -> None:
        response = {"status_code": status, "request_id": f"req_{uuid.uuid4().hex}", "body": body}
        error = None
        if status != 200:
            error = {"code": body["error"]["type"], "message": body["error"]["message"], "line": request.line}
        self._add(request.line, request.custom_id, response, error)

    def add_bad_line(self, bad: BadLine) -> None:
        self._add(
            bad.line, bad.custom_id, None, {"code": "invalid_line", "message": bad.message, "line": bad.line}
        )

    def put_in_order(self) -> None:
        """Programs written for vLLM may pair the two files line by line."""
        if self._path.is_file() and list(self._results) != sorted(self._results):
            try:
                self._rewrite()
            except OSError as error:
                notice(f"The results stay in the order in which they finished: {one_line(error)}")

    def close(self) -> None:
        with self._reporting_errors():
            self._file.close()

    def _add(self, line: int, custom_id: str | None, response: Json | None, error: Json | None) -> None:
        result = {
            "id": f"batch_req_{uuid.uuid4().hex}",
            "custom_id": custom_id,
            "response": response,
            "error": error,
        }
        self._results[line] = json.dumps(result) + "\n"
        with self._reporting_errors():
            self._file.write(self._results[line])
            self._file.flush()

    def _keep_successes(self, line_of_id: dict[str, int]) -> None:
        if not self._path.is_file():
            raise EightfoldError(
                f"--resume needs an output that it can read back, which {self._path} is not."
            )
        for number, text in enumerate(_read_lines(self._path), start=1):
            where = f"Cannot resume: line {number} of {self._path}"
            try:
                result = json.loads(text)
                succeeded = result["error"] is None
                line = line_of_id.get(result["custom_id"])
            except (ValueError, LookupError, TypeError) as error:
                if not text.strip() or not text.endswith("\n"):  # a crash may cut the last line short
                    continue
                raise EightfoldError(f"{where} is not a result.") from error
            if not succeeded:
                continue
            if line is None:
                raise EightfoldError(f"{where} answers {result['custom_id']!r}, which is not in the input.")
            self._results[line] = text.rstrip("\n") + "\n"

    def _rewrite(self) -> None:
        """Writes the results in the input's order, through a second file so that a crash loses nothing."""
        target = self._path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            fresh = Path(folder, target.name)
            with fresh.open("w", encoding="utf-8") as file:
                file.writelines(self._results[line] for line in sorted(self._results))
            shutil.copymode(target, fresh)
            fresh.replace(target)
        self._file.close()
        self._file = target.open("a", encoding="utf-8")

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise EightfoldError(f"Cannot write {self._path}: {error.strerror}.") from error
