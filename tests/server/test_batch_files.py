"""Reading a batch's requests, and writing its results."""

import json
from contextlib import closing

import pytest

from eightfold import EightfoldError
from eightfold.server.batch_files import BatchRequest, ResultsFile, read_requests

BODY = {"prompt": "café\u2028au lait"}
REQUESTS = [BatchRequest(number, name, "/v1/completions", BODY) for number, name in enumerate("abc", 1)]
REFUSAL = {"error": {"type": "invalid_request_error", "message": "No."}}


def line(**changes):
    entry = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": BODY}
    return json.dumps(entry | changes, ensure_ascii=False)


def ids_in(path):
    return [json.loads(text)["custom_id"] for text in path.read_text().splitlines()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_any_editor_saves_it(tmp_path, encoding, newline):
    text = newline.join([line(), line(custom_id="b"), line(custom_id="c"), " ", ""])
    (tmp_path / "in").write_bytes(text.encode(encoding))
    assert read_requests(tmp_path / "in") == (REQUESTS, [])


@pytest.mark.parametrize(
    ("text", "custom_id", "message"),
    [
        ('{"a": 1,}', None, "not valid JSON at column"),
        pytest.param("[" * 100_000, None, "not valid JSON", id="deep"),
        ("[]", None, "must be a JSON object"),
        ("{}", None, "custom_id must be a string, but it is missing"),
        (line(custom_id=7), None, "custom_id must be a string, not 7"),
        (line(), None, "Line 1 already has the custom_id 'a'"),
        (line(custom_id="b", method="GET"), "b", "method must be POST"),
        (line(custom_id="b", url="/v1/embeddings"), "b", 'not "/v1/embeddings"'),
        (line(custom_id="b", body="{}"), "b", "body must be a JSON object"),
    ],
)
def test_a_bad_line_is_reported_by_its_number(tmp_path, text, custom_id, message):
    (tmp_path / "in").write_text(f"{line()}\n\n{text}\n", encoding="utf-8")
    requests, (bad,) = read_requests(tmp_path / "in")
    assert requests == REQUESTS[:1]
    assert (bad.line, bad.custom_id) == (3, custom_id) and message in bad.message


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no request"),
        (json.dumps(json.loads(line()), indent=2).encode(), "one whole JSON object. Line 1"),
        (b'{}\n{"a": "caf\xe9"}', "Line 2 of .* is not utf-8"),
    ],
)
def test_a_file_without_a_request_is_refused(tmp_path, content, message):
    (tmp_path / "in").write_bytes(content)
    with pytest.raises(EightfoldError, match=message):
        read_requests(tmp_path / "in")


def test_results_are_on_disk_at_once_and_in_order_at_the_end(tmp_path):
    path = tmp_path / "out"
    path.write_text("older")
    path.chmod(0o640)
    with closing(ResultsFile(path, REQUESTS, resume=False)) as results:
        assert path.read_text() == "older"  # the engine may yet fail to start
        results.start()
        for request in reversed(REQUESTS):
            results.add_response(request, 200, {})
            assert ids_in(path)[-1] == request.custom_id
        results.put_in_order()
    assert ids_in(path) == ["a", "b", "c"]
    assert path.stat().st_mode & 0o777 == 0o640 and list(tmp_path.iterdir()) == [path]


def test_resuming_keeps_only_whole_answers(tmp_path):
    path = tmp_path / "out"
    with closing(ResultsFile(path, REQUESTS, resume=True)) as results:
        results.add_response(REQUESTS[0], 400, REFUSAL)
        results.add_response(REQUESTS[1], 200, {})
        results.add_response(REQUESTS[2], 200, {})
    path.write_text(path.read_text()[:-10])
    with closing(ResultsFile(path, REQUESTS, resume=True)) as results:
        assert [results.has_result(request) for request in REQUESTS] == [False, True, False]
        results.start()
        results.add_response(REQUESTS[0], 200, {})
    assert ids_in(path) == ["b", "a"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("notes\n", "line 1 of .* is not a result"),
        ('{"custom_id": "z", "error": null}\n', "not in the input"),
    ],
)
def test_another_file_is_not_resumed(tmp_path, content, message):
    (tmp_path / "out").write_text(content)
    with pytest.raises(EightfoldError, match=message):
        ResultsFile(tmp_path / "out", REQUESTS, resume=True)


def test_an_output_that_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(EightfoldError, match=r"Cannot write .*No such file"):
        ResultsFile(tmp_path / "absent/out", REQUESTS, resume=False)
