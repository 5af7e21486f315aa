"""Models and adapters load from a cache that another library filled, with no hub."""

import shutil

import pytest
from huggingface_hub import HfApi, constants
from huggingface_hub.hf_api import RepoFile

from eightfold import EightfoldError, LoRARequest
from eightfold.checkpoint.files import ModelFiles
from tests.support.adapters import write_adapter
from tests.support.engines import generate, greedy, on_cpu, random_tokens
from tests.support.tiny import write_tiny

COMMIT = "0123456789" * 4
PROMPT = random_tokens(9)


@pytest.fixture
def put_in_cache(monkeypatch, tmp_path):
    """Lays a folder out as Transformers and PEFT leave it: a ref and a snapshot, but no list of files."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def put_in_cache(folder, name):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        snapshot = shutil.copytree(folder, repository / "snapshots" / COMMIT)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(COMMIT)
        return snapshot

    return put_in_cache


@pytest.mark.parametrize("revision", [None, COMMIT])
@pytest.mark.parametrize("shards", [1, 2])
def test_a_model(shards, revision, put_in_cache, tmp_path):
    tiny = write_tiny(tmp_path / "model", shards=shards)
    put_in_cache(tiny.folder, "owner/model")
    llm = on_cpu("owner/model", revision=revision)
    assert generate(llm, [PROMPT], greedy(3)) == [tiny.greedy(PROMPT, 3)]


def test_an_adapter(put_in_cache, tiny, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", tiny)
    put_in_cache(adapter.folder, "owner/adapter")
    llm = on_cpu(tiny.folder, enable_lora=True)
    request = LoRARequest("adapter", 1, "owner/adapter")
    assert generate(llm, [PROMPT], greedy(3), request) == [adapter.greedy(PROMPT, 3)]


def test_what_the_cache_lacks_is_an_error_that_names_the_variable(put_in_cache, tiny):
    snapshot = put_in_cache(tiny.folder, "owner/model")
    for weights in snapshot.glob("*.safetensors"):
        weights.unlink()
    for name in ("owner/model", "owner/absent"):
        with pytest.raises(EightfoldError, match=r"lacks its files\. Unset HF_HUB_OFFLINE"):
            on_cpu(name)


def test_a_snapshot_with_a_known_gap_serves_offline_only(put_in_cache, tiny, monkeypatch, caplog):
    snapshot = put_in_cache(tiny.folder, "owner/model")

    def lose_the_connection(*_, **__):
        raise ConnectionError("connection lost")

    # A download that breaks off leaves the hub's list of files in the cache.
    listed = [RepoFile(path=name, size=1, oid="0") for name in ("config.json", "chat_template.jinja")]
    (snapshot / "chat_template.jinja").unlink(missing_ok=True)
    with monkeypatch.context() as online:
        online.setattr(constants, "HF_HUB_OFFLINE", False)
        online.setattr(HfApi, "list_repo_tree", lambda *_, **__: listed)
        online.setattr("huggingface_hub._snapshot_download.hf_hub_download", lose_the_connection)
        with pytest.raises(EightfoldError, match="fetching it from the hub failed: connection lost"):
            ModelFiles("owner/model", COMMIT)

    assert ModelFiles("owner/model").folder == snapshot
    assert "the cache is used as it is" in caplog.text
    assert "chat_template.jinja" in caplog.text


@pytest.mark.parametrize("subfolder", [None, "drafts/small"])
def test_the_files_are_those_of_the_configs_commit(subfolder, tmp_path, monkeypatch):
    """As on a mirror whose "main" is a commit that it cannot list yet."""
    snapshot = tmp_path / COMMIT

    def download_snapshot(name, revision, **_):
        if revision != COMMIT:
            raise FileNotFoundError(revision)
        return snapshot

    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file, **_: snapshot / file)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    assert ModelFiles("owner/model", subfolder=subfolder).folder == snapshot / (subfolder or "")
