"""The files of a repository on the Hugging Face Hub: all from one commit, and fetched only if they are not cached."""

from pathlib import Path

# The first commit seen of each cached repository. Another program may move `main` while this one reads.
_commits: dict[Path, str] = {}


class HubError(Exception):
    """The Hub did not give a file. The message is the cause, in one line."""


class HubUnreachable(HubError):
    """The file is not cached, and the Hub cannot be asked whether there is one."""


def is_cached(repository: str, name: str) -> bool:
    return isinstance(_look_up(repository, name), str)


def fetch(repository: str, name: str) -> Path | None:
    """None if the repository has no such file."""
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        cached = _look_up(repository, name)
        if cached is not None:  # Anything but a path records that there is no such file.
            return Path(cached) if isinstance(cached, str) else None
        if (listing := _listing(repository)) is not None and name not in listing:
            return None
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=_commit(repository)))
    except Exception as error:  # The client raises the errors of whichever HTTP library its version uses.
        cause = str(error).strip().partition("\n")[0][:300]
        if isinstance(error, LocalEntryNotFoundError):
            raise HubUnreachable(cause) from None
        if isinstance(error, EntryNotFoundError):
            return None
        raise HubError(cause) from None


def fetch_optional(repository: str, name: str) -> Path | None:
    """Older clients leave no record of the files that a repository lacks. Offline, their cache is believed."""
    try:
        return fetch(repository, name)
    except HubUnreachable:
        if _listing(repository) is not None:
            raise  # The file exists, and going on without it would change the result.
        return None


def _listing(repository: str) -> set[str] | None:
    """The names of the commit's files, which newer clients record when they download a repository."""
    import huggingface_hub

    if not hasattr(huggingface_hub, "get_cached_repo_tree") or not (commit := _commit(repository)):
        return None
    try:
        return {file.path for file in huggingface_hub.get_cached_repo_tree(repository, revision=commit)}
    except huggingface_hub.errors.CachedRepoTreeNotFoundError:
        return None


def _look_up(repository: str, name: str) -> object:
    import huggingface_hub

    return huggingface_hub.try_to_load_from_cache(repository, name, revision=_commit(repository))


def _commit(repository: str) -> str | None:
    """What `main` was when it was last downloaded. None until a first file has been asked for."""
    from huggingface_hub import constants

    reference = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "refs", "main")
    if reference not in _commits and reference.is_file():
        _commits[reference] = reference.read_text().strip()
    return _commits.get(reference)
