"""What the collector has found, on its way from its threads to the index."""

import threading

from perfmapd.store.index import Image


class ImageBook:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._images: dict[int, Image] = {}
        self._changed: set[int] = set()
        self._count = 0

    def _put(self, image: Image) -> None:
        self._images[image.id] = image
        self._changed.add(image.id)

    def add(
        self,
        key: str,
        first_ns: int,
        last_ns: int,
        file: str | None = None,
        problem: str | None = None,
    ) -> int:
        with self._lock:
            self._count += 1
            self._put(Image(key, self._count, first_ns, last_ns, file, problem))
            return self._count

    def covers_from(self, id: int, time_ns: int) -> bool:
        image = self._images.get(id)
        return image is not None and image.first_ns <= time_ns

    def extend(self, id: int, first_ns: int, last_ns: int) -> bool:
        """False if the image has been forgotten."""
        with self._lock:
            if image := self._images.get(id):
                self._put(image._replace(first_ns=min(image.first_ns, first_ns), last_ns=last_ns))
            return image is not None

    def settle(self, id: int, file: str | None = None, problem: str | None = None) -> None:
        with self._lock:
            if image := self._images.get(id):
                self._put(image._replace(file=file, problem=problem))

    def take(self) -> list[Image]:
        with self._lock:
            changed, self._changed = self._changed, set()
            return [self._images[id] for id in changed]

    def checkpoint(self, keys_in_use: set[str], since_ns: int) -> None:
        """Make the next `take` give all that a new segment needs, and forget the rest."""
        with self._lock:
            self._images = {
                id: image
                for id, image in self._images.items()
                if image.key in keys_in_use or image.last_ns >= since_ns
            }
            self._changed = set(self._images)
