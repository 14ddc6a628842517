"""A `Place` in S3 or Google Cloud Storage, through TensorStore.

Nothing can be renamed there, so an entry is finished once it has its manifest. An empty object beside it then says
so too, which tells an entry that has lost its manifest from one that never had any.
"""

import contextlib
import dataclasses
import errno
import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Self

from jaxtrain.errors import InputError, Unreachable
from jaxtrain.files.paths import cache_folder, private_cache
from jaxtrain.files.place import MANIFEST, Confirm, Holder, Place, cause_of
from jaxtrain.files.storage.folder import Folder
from jaxtrain.files.storage.lease import FILE_NAME, Lease

FINISHED = ".finished"
# TensorStore would wait for a silent server for ever, and retry for a quarter of an hour.
SILENCE_S = 30
RETRIES = {"max_retries": 5, "initial_delay": "1s", "max_delay": "16s"}
# An object is sent in one request, and read back into memory whole.
_OBJECT_BYTES = 128 << 20
_URL = re.compile(r"(s3|gs)://([a-z0-9][a-z0-9._-]+[a-z0-9])((?:/[^\\?#\x00-\x1f\ud800-\udfff]*)?)")


@dataclasses.dataclass(frozen=True)
class Bucket:
    scheme: str
    bucket: str
    parts: tuple[str, ...]

    @classmethod
    def parse(cls, url: str) -> Self:
        match = _URL.fullmatch(url)
        parts = tuple(filter(None, match[3].split("/"))) if match else ()
        if not match or {".", ".."} & set(parts):
            raise InputError(f"{url} is not a folder or a bucket's URL. Write s3://bucket/run or gs://bucket/run.")
        return cls(match[1], match[2], parts)

    def __str__(self) -> str:
        return "/".join((f"{self.scheme}://{self.bucket}", *self.parts))

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else ""

    @property
    def parent(self) -> Self:
        return dataclasses.replace(self, parts=self.parts[:-1])

    def __truediv__(self, name: str) -> Self:
        return dataclasses.replace(self, parts=(*self.parts, *name.split("/")))

    def exists(self) -> bool:
        return self.read_version()[0] is not None

    def blocks(self) -> Iterator[bytes]:
        content, _ = self.read_version()
        if content is None:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self))
        yield content

    def put(self, content: bytes) -> None:
        with self._asking() as objects:
            objects.write(self._key, content).result()

    def read_version(self) -> tuple[bytes | None, bytes]:
        """The content, if there is any, and a token for this version of it."""
        with self._asking() as objects:
            found = objects.read(self._key).result()
        return found.value if found.state == "value" else None, found.stamp.generation

    def replace_version(self, version: bytes, content: bytes) -> bool:
        """Writes unless someone else has since `read_version`."""
        with self._asking() as objects:
            return bool(objects.write(self._key, content, if_equal=version).result().generation)

    def files(self) -> list[str]:
        return self._names("")

    def remove(self) -> None:
        import tensorstore

        with self._asking() as objects:
            objects.write(self._key, None).result()
            (objects / self._prefix).delete_range(tensorstore.KvStore.KeyRange()).result()

    def database(self, options: dict[str, Any]) -> Any:
        import tensorstore

        driver = _connect(self.scheme, self.bucket)
        spec = {"driver": "ocdbt", "base": driver.spec | {"path": self._prefix}, "target_data_file_size": _OBJECT_BYTES}
        return tensorstore.KvStore.open(spec | options, context=driver.context).result()

    def on_disk(self) -> Path:
        """A copy in the cache, named by its content."""
        files = {name: b"".join((self / name).blocks()) for name in self.files() if ".." not in name.split("/")}
        digests = [(name, hashlib.sha256(content).hexdigest()) for name, content in files.items()]
        try:
            copy = private_cache("copies") / hashlib.sha256(repr(digests).encode()).hexdigest()[:32]
            with tempfile.TemporaryDirectory(dir=copy.parent) as scratch:
                (own := Folder(scratch, "own")).mkdir()
                for name, content in files.items():
                    (own / name.lstrip("/")).put(content)
                with contextlib.suppress(OSError):  # It is there already.
                    own.rename(copy)
        except OSError as error:
            raise InputError(f"{cache_folder()}: {error.strerror}. Set JAXTRAIN_CACHE to a folder with room.") from None
        return copy

    def link(self, target: Place, names: Iterable[str]) -> bool:
        return False

    def free_bytes(self) -> int | None:
        return None

    def entries(self, start: str) -> dict[str, bool]:
        found: dict[str, bool] = {}
        for file in self._names(start):
            name, _, inner = file.partition("/")
            entry = name.removesuffix(FINISHED)
            found[entry] = found.get(entry, False) or inner == MANIFEST or entry != name
        return found

    def begin(self, name: str) -> Self:
        return self / name

    def finish(self, manifest: bytes) -> Self:
        (self / MANIFEST).put(manifest)
        with contextlib.suppress(Unreachable):  # The entry is whole without it.
            self._mark.put(b"")
        return self

    def withdraw(self) -> None:
        self._mark.remove()
        (self / MANIFEST).remove()

    def hold(self, holder: Holder) -> AbstractContextManager[Confirm]:
        return Lease(self / FILE_NAME, holder).held()

    @property
    def _key(self) -> str:
        return "/".join(self.parts)

    @property
    def _prefix(self) -> str:
        return "".join(f"{part}/" for part in self.parts)

    @property
    def _mark(self) -> Self:
        return self.parent / (self.name + FINISHED)

    def _names(self, start: str) -> list[str]:
        with self._asking() as objects:
            keys = (objects / (self._prefix + start)).list().result()
        # A name that ends in a slash is some program's stand-in for an empty folder.
        return sorted(name for key in keys if (name := start + key.decode()) and not name.endswith("/"))

    @contextlib.contextmanager
    def _asking(self) -> Iterator[Any]:
        """All the bucket's objects. TensorStore raises ValueError for every kind of failure."""
        try:
            yield _connect(self.scheme, self.bucket).objects
        except ValueError as error:
            cause = cause_of(error)
            if re.match(r"PERMISSION_DENIED|UNAUTHENTICATED|NOT_FOUND|Invalid", cause):
                raise InputError(f"{self}: {cause}. Check the bucket's name and the credentials.") from None
            raise Unreachable(f"{self} cannot be reached: {cause}") from None


class _Driver(NamedTuple):
    spec: dict[str, Any]
    context: Any
    """Databases can be joined only if they share one."""
    objects: Any


@functools.cache
def _connect(scheme: str, bucket: str) -> _Driver:
    import tensorstore

    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", str(SILENCE_S))
    os.environ.setdefault("TENSORSTORE_CURL_CONNECT_TIMEOUT_SECONDS", str(SILENCE_S))
    resources: dict[str, Any] = {"s3_request_retries": RETRIES, "gcs_request_retries": RETRIES}
    if "AWS_ACCESS_KEY_ID" in os.environ:
        # The usual search logs an error for each file that it misses.
        resources["aws_credentials"] = {"type": "environment"}
    spec, context = _spec(scheme, bucket), tensorstore.Context(resources)
    return _Driver(spec, context, tensorstore.KvStore.open(spec, context=context).result())


def _spec(scheme: str, bucket: str) -> dict[str, Any]:
    if scheme == "gs":
        return {"driver": "gcs", "bucket": bucket}
    # Left to itself, TensorStore looks before it writes on any server but Amazon's, and two leases could both pass.
    spec = {"driver": "s3", "bucket": bucket, "use_conditional_write": True}
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        spec["endpoint"] = endpoint.rstrip("/")
        spec["aws_region"] = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    return spec
