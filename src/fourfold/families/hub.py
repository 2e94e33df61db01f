"""From a hub name or a folder to a folder. A model that is whole in the hub's cache never touches the network."""

import errno
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from fourfold import storage
from fourfold.errors import CheckpointError
from fourfold.families import files

Choice = Callable[[list[str]], list[str]]

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_MODULE_FOLDER = re.compile(r"\.|\d+_\w+")  # the top, or sentence-transformers' "1_Pooling"
_SHARD = re.compile(r".*-\d+-of-\d+\.\w+")
_CANNOT_STORE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


def settings_only(listing: list[str]) -> list[str]:
    return [name for name in listing if _in_model(name) and PurePosixPath(name).name in files.SETTINGS]


def whole(listing: list[str]) -> list[str]:
    """The files of a repository that loading reads: the weights in one format, and no exports or other frameworks."""
    chosen = settings_only(listing) + [name for name in listing if name == files.TOOL_TEMPLATE]
    paths = [PurePosixPath(name) for name in listing if _in_model(name)]
    for folder in {path.parent for path in paths}:
        here = {path.name for path in paths if path.parent == folder}
        names = here & set(files.TOKENIZER)
        if "tokenizer.json" in names:
            names -= set(files.VOCABULARIES) - {"tokenizer.json"}
        if weights := next((name for name in files.WEIGHTS + files.ADAPTER_WEIGHTS if name in here), None):
            names.add(weights)
            if weights.endswith(".index.json"):
                names |= {name for name in here if _SHARD.fullmatch(name) and name.endswith(weights.split(".")[1])}
        chosen += [str(folder / name) for name in names]
    return sorted(chosen)


def _in_model(name: str) -> bool:
    return bool(_MODULE_FOLDER.fullmatch(str(PurePosixPath(name).parent)))


def locate(source: str | Path, choose: Choice = whole, vet: Callable[[str], object] | None = None) -> Path:
    """`vet` is called with the name before anything is downloaded, so that it can refuse the model cheaply."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise CheckpointError(f"A model is named by a hub name or a folder, not by {source!r}.")
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        if not os.access(path, os.X_OK):
            raise files.unreadable(source, PermissionError("Permission denied"))
        return Path(path).absolute()
    if os.path.exists(path):
        raise CheckpointError(f"{source} is a file. Give the folder that holds it and its config.")
    if not isinstance(source, str) or not _NAME.fullmatch(source) or len(source) > 200:
        raise CheckpointError(f"There is no folder {source}, and it is not a hub name such as google-t5/t5-small.")
    snapshot = _snapshot(source)
    try:
        return _fetch(source, snapshot, choose, vet)
    except _Unreachable as error:
        # The cache may hold only what another library needed. With no listing to say so, it is all there is.
        if not error.lacking and snapshot and files.present(snapshot, files.SETTINGS):
            storage.log.warning("Cannot ask the hub whether %s is fully downloaded. Using the files here.", source)
            return snapshot
        lacking = f" Not yet downloaded: {', '.join(error.lacking)}." if error.lacking else ""
        raise CheckpointError(
            f"There is no folder {source}, and it cannot be fetched from the hub ({error}).{lacking} "
            "Check the name and the connection; for a private or gated model, set HF_TOKEN."
        ) from error


def _cache() -> Path:
    """Where huggingface_hub keeps its downloads, worked out without the cost of importing it."""
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(folder)))


def _snapshot(name: str) -> Path | None:
    """The folder of the main branch, as it was when it was first downloaded."""
    repository = _cache() / f"models--{name.replace('/', '--')}"
    with suppress(OSError, ValueError):
        if (commit := (repository / "refs" / "main").read_text().strip()).isalnum():
            return repository / "snapshots" / commit
    return None


class _Unreachable(Exception):
    def __init__(self, cause: Exception, lacking: list[str]) -> None:
        super().__init__(str(cause).strip().partition("\n")[0] or type(cause).__name__)
        self.lacking = lacking


def _fetch(name: str, snapshot: Path | None, choose: Choice, vet: Callable[[str], object] | None) -> Path:
    wanted = choose(_listing(name, snapshot))
    lacking = [file for file in wanted if not (snapshot and os.path.isfile(snapshot / file))]
    if snapshot and not lacking:
        return snapshot
    if not wanted:
        raise CheckpointError(f"{name} on the hub has no config.json. Choose a checkpoint in transformers' format.")
    if vet:
        vet(name)  # which downloads the configs
        return _fetch(name, _snapshot(name), choose, None)
    import huggingface_hub

    storage.announce("Downloading %s: %s.", name, ", ".join(lacking))
    revision = snapshot.name if snapshot else None
    try:
        folder = huggingface_hub.snapshot_download(name, revision=revision, cache_dir=_cache(), allow_patterns=wanted)
    except Exception as error:  # which ones depends on the hub's HTTP library
        if getattr(error, "errno", None) in _CANNOT_STORE:
            raise CheckpointError(
                f"Cannot download {', '.join(lacking)} of {name} into {_cache()}: {error}. "
                "Set HF_HUB_CACHE to a folder that has room and can be written."
            ) from error
        raise _Unreachable(error, lacking) from error
    if lacking := [file for file in wanted if not (Path(folder) / file).is_file()]:
        raise _Unreachable(ConnectionError("the download did not finish"), lacking)
    if not snapshot:
        _listing(name, Path(folder))  # kept for the next start
    return Path(folder)


def _listing(name: str, snapshot: Path | None) -> list[str]:
    """Every file of the repository. Only this can tell a file that it lacks from one that was never downloaded."""

    def ask() -> list[str]:
        import huggingface_hub

        try:
            return huggingface_hub.list_repo_files(name, revision=snapshot.name if snapshot else None)
        except Exception as error:
            raise _Unreachable(error, []) from error

    if snapshot is None:
        return ask()
    with suppress(OSError, ValueError, KeyError, TypeError):  # recent versions of huggingface_hub keep it themselves
        return list(json.loads((snapshot.parents[1] / "trees" / f"{snapshot.name}.json").read_bytes())["files"])
    key = storage.digest(name, snapshot.name)
    return json.loads(storage.cached("listings", key, lambda file: file.write(json.dumps(ask()).encode())).read_bytes())
