"""Writes the files of `--output`, so that a full disk spoils none that are already there."""

import os
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tensor_ir.errors import InputError


def write_folder(files: Mapping[str, bytes | memoryview], folder: Path) -> None:
    """All files are written beside their places first, and only then moved in."""
    drafts: dict[Path, Path] = {}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            path = Path(os.path.realpath(folder / name))  # a link keeps pointing at its file
            if path.exists() and not path.is_file():
                raise InputError(f"cannot write {folder / name}: it is not a regular file")
            drafts[path] = path.with_name(f".tilewright-{uuid.uuid4().hex}")
            with drafts[path].open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # some file systems only find out here that they are full
            with suppress(OSError):
                shutil.copymode(path, drafts[path])
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()


def write_texts(files: Mapping[str, str], folder: Path) -> None:
    write_folder({name: text.encode() for name, text in files.items()}, folder)
