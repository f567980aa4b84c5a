"""Writes and lists files in a folder that other workers change at the same time."""

from contextlib import suppress

from rowfeed._storage.files import Store


def write_file(store: Store, path: str, content: bytes) -> None:
    try:
        with store.write(path) as file:
            file.write(content)
    except FileNotFoundError:
        # Another worker wrote it too, finished the job and removed our temporary file.
        if not store.find(path):
            raise


def all_sizes(store: Store, folder: str) -> dict[str, int]:
    """Return the sizes of the files at any depth, by path."""
    while store.is_folder(folder):
        with suppress(FileNotFoundError):  # another worker removed a folder inside it
            return {file.path: file.size for file in store.walk(folder)}
    return {}


def file_sizes(store: Store, folder: str) -> dict[str, int]:
    """Return the sizes of the files that lie directly in a folder, by name."""
    names = {path[len(folder) :].lstrip("/"): size for path, size in all_sizes(store, folder).items()}
    return {name: size for name, size in names.items() if "/" not in name}
