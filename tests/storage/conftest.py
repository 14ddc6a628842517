import pytest

from jaxtrain.files.storage import bucket, place_of


@pytest.fixture
def local_buckets(monkeypatch, tmp_path_factory):
    """Every bucket is one flat database on this disk, so no test that uses this can reach a network."""
    spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{tmp_path_factory.mktemp('bucket')}/"}}
    monkeypatch.setattr(bucket, "_spec", lambda *where: spec)
    bucket._connect.cache_clear()
    yield
    bucket._connect.cache_clear()


@pytest.fixture(params=["folder", "bucket"])
def store(request, tmp_path, local_buckets):
    return place_of(tmp_path / "the store" if request.param == "folder" else "s3://bucket/runs/first")
