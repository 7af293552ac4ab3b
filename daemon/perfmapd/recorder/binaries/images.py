"""The images that the binary capture has made, on their way from its threads to the index."""

import threading

from perfmapd.open_file import OpenFile
from perfmapd.store.index import Image, image_at


class ImageBook:
    """Which copy shows each file's code, and when. Any thread may call any method."""

    def __init__(self) -> None:
        self.changes = 0
        self._lock = threading.Lock()
        self._images: dict[int, Image] = {}
        self._ids: dict[str, list[int]] = {}  # by key
        self._originals: dict[int, OpenFile] = {}  # by id: the file that is being copied
        self._changed: set[int] = set()
        self._count = 0

    def _put(self, image: Image) -> None:
        self._images[image.id] = image
        self._changed.add(image.id)
        self.changes += 1

    def add(
        self,
        key: str,
        first_ns: int,
        last_ns: int,
        file: str | None = None,
        problem: str | None = None,
        original: OpenFile | None = None,
    ) -> int:
        """Adds an image and returns its id. `original` must stay open until `finish_copy`."""
        with self._lock:
            self._count += 1
            self._ids.setdefault(key, []).append(self._count)
            if original is not None:
                self._originals[self._count] = original
            self._put(Image(key, self._count, first_ns, last_ns, file, problem))
            return self._count

    def get(self, id: int) -> Image | None:
        return self._images.get(id)

    def find(self, key: str, mapped_ns: int) -> Image | None:
        with self._lock:
            return image_at((self._images[id] for id in self._ids.get(key, ())), mapped_ns)

    def overlaps(self, key: str, first_ns: int, last_ns: int, but_for: int = 0) -> bool:
        """Tells whether any image of that key but one claims part of that time."""
        with self._lock:
            others = (self._images[id] for id in reversed(self._ids.get(key, ())) if id != but_for)
            return any(first_ns <= i.last_ns and i.first_ns <= last_ns for i in others)

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    @property
    def uncopied(self) -> int:
        return len(self._originals)

    def borrow_original(self, id: int) -> OpenFile | None:
        """Returns a duplicate of a local file that is still being copied."""
        with self._lock:
            original = self._originals.get(id)
            return original.duplicate() if original and not original.is_remote else None

    def extend(self, id: int, first_ns: int, last_ns: int) -> None:
        with self._lock:
            if image := self._images.get(id):
                first_ns, last_ns = min(image.first_ns, first_ns), max(image.last_ns, last_ns)
                self._put(image._replace(first_ns=first_ns, last_ns=last_ns))

    def end(self, id: int, last_ns: int) -> None:
        with self._lock:
            if image := self._images.get(id):
                self._put(image._replace(last_ns=last_ns))

    def set_written(self, id: int, written_ns: int) -> None:
        with self._lock:
            if image := self._images.get(id):
                self._put(image._replace(written_ns=written_ns))

    def finish_copy(self, id: int, file: str | None = None, problem: str | None = None) -> None:
        with self._lock:
            self._originals.pop(id, None)
            if image := self._images.get(id):
                self._put(image._replace(file=file, problem=problem))

    def is_being_copied(self, id: int) -> bool:
        return id in self._originals

    def abandon_copy(self, id: int, problem: str) -> None:
        """Leaves the image without a file, unless its copy is already made."""
        with self._lock:
            if self._originals.pop(id, None) is not None and (image := self._images.get(id)):
                self._put(image._replace(problem=problem))

    def take(self) -> list[Image]:
        with self._lock:
            changed, self._changed = self._changed, set()
            return [self._images[id] for id in changed]

    def checkpoint(self, keys_in_use: set[str], since_ns: int) -> None:
        """Makes the next `take` give all that a new segment needs, and forgets the rest."""
        with self._lock:
            self._images = {
                id: image
                for id, image in self._images.items()
                if image.key in keys_in_use or image.last_ns >= since_ns
            }
            self._changed, self._ids = set(self._images), {}
            for image in self._images.values():
                self._ids.setdefault(image.key, []).append(image.id)
