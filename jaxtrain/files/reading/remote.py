"""A file at an `s3://`, `gs://` or `hf://` URL, as a `Path` that can be listed and read. fsspec does the work."""

import contextlib
import errno
import io
import os
import stat
from collections.abc import Iterator
from pathlib import Path, PosixPath
from typing import Any, Self

from jaxtrain.errors import InputError, Unreachable
from jaxtrain.files.paths import is_url

# What each needs, beside fsspec.
_CLIENTS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "hf": ("huggingface_hub", None)}
# How the three say which content a file has.
_VERSION_KEYS = ("ETag", "md5Hash", "crc32c", "blob_id", "xet_hash")
_REQUEST_BYTES = 8 << 20


def path_of(location: str) -> Path:
    if not is_url(location):
        return Path(location)
    if location.partition("://")[0] not in _CLIENTS:
        raise InputError(
            f"{location}: only s3://, gs:// and hf:// URLs are read. Download or mount the data, and give its path."
        )
    return RemotePath(location)


class RemotePath(PosixPath):
    """Its first part is the scheme, as in `s3:`. Only the methods here, and those that touch no file, may be used."""

    def __str__(self) -> str:
        scheme, slash, rest = super().__str__().partition("/")
        return f"{scheme}//{rest}" if scheme.endswith(":") else scheme + slash + rest

    def resolve(self, strict: bool = False) -> Self:
        return self

    def exists(self, **options: Any) -> bool:
        return self._kind() is not None

    def is_dir(self, **options: Any) -> bool:
        return self._kind() == "directory"

    def is_file(self, **options: Any) -> bool:
        return self._kind() == "file"

    def stat(self, **options: Any) -> os.stat_result:
        """Of a file, and only its size."""
        return os.stat_result((stat.S_IFREG, 0, 0, 1, 0, 0, self._info()["size"], 0, 0, 0))

    def version(self) -> str:
        """A string that changes when the file does."""
        info = self._info()
        return f"{info['size']} {next(filter(None, map(info.get, _VERSION_KEYS)), '')}"

    def iterdir(self) -> Any:
        with self._asking() as files:
            return iter(self._paths(files.ls(self._key, detail=False)))

    def matches(self) -> list[Path]:
        """Of this glob. As in a shell, a wildcard matches no hidden file."""
        with self._asking() as files:
            found = self._paths(files.glob(self._key))
        hides = not any(part.startswith(".") for part in self.parts)
        return [path for path in found if not (hides and any(part.startswith(".") for part in path.parts))]

    def forget_listings(self) -> None:
        """fsspec would keep them for as long as the process lives."""
        with self._asking() as files:
            files.invalidate_cache()

    def open(self, mode: str = "rb", *options: Any, **more: Any) -> Any:  # type: ignore[override]
        assert mode == "rb"
        with self._asking() as files:
            return io.BufferedReader(_Reader(self, files.open(self._key, "rb", cache_type="none")), _REQUEST_BYTES)

    @property
    def _key(self) -> str:
        return "/".join(self.parts[1:])

    def _paths(self, keys: list[str]) -> list[Path]:
        # Some programs store an empty object under a folder's own name.
        return sorted({RemotePath(f"{self.parts[0]}//{key}") for key in keys} - {self})

    def _info(self) -> dict[str, Any]:
        with self._asking() as files:
            return files.info(self._key)

    def _kind(self) -> str | None:
        if len(self.parts) < (4 if self.parts[:2] == ("hf:", "datasets") else 2):
            return None  # It is above any bucket or data set.
        try:
            return self._info()["type"]
        except FileNotFoundError:
            return None

    @contextlib.contextmanager
    def _asking(self) -> Iterator[Any]:
        """The file system. Each client has errors of its own, which become three: missing, refused and unreachable."""
        import fsspec

        scheme = self.parts[0].removesuffix(":")
        try:
            yield fsspec.filesystem(scheme)
        except ImportError:
            package, extra = _CLIENTS[scheme]
            works = f"Run: pip install {package}" + (f' (or ".[{extra}]" in a clone)' if extra else "")
            raise InputError(f"{self}: reading {scheme}:// data needs {package}. {works}") from None
        except (FileNotFoundError, NotImplementedError):
            raise FileNotFoundError(errno.ENOENT, "No such file", str(self)) from None
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            if _is_refusal(error):
                anonymous = " For a public bucket, set FSSPEC_S3_ANON=true." * (scheme == "s3")
                raise InputError(f"{self}: {cause}. Check the URL and the credentials.{anonymous}") from None
            raise Unreachable(f"{self} cannot be reached: {cause}") from None


def _is_refusal(error: Exception) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", getattr(error, "code", None))
    is_named = any(word in type(error).__name__ for word in ("Credentials", "ParamValidation"))
    is_forbidden = isinstance(error, PermissionError) or str(error).startswith("Forbidden")
    return isinstance(error, ValueError) or is_named or is_forbidden or status in (400, 401, 403)


class _Reader(io.RawIOBase):
    def __init__(self, path: RemotePath, file: Any) -> None:
        self.name, self._path, self._file = str(path), path, file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with self._path._asking():
            content = self._file.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)
