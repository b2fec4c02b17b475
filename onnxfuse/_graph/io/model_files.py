"""A model's file and its data files, each mapped once, so that all who read them see the same bytes."""

import copy
from pathlib import Path

from onnxfuse._graph.io.external_data import DataFiles, require_unchanged_memory

OWN_LOCATION = "/"  # stands for the model's own file. No model may name it, since it is outside its folder.


class ModelFiles:
    """A source for `load_model`. The weights are read where they lie."""

    def __init__(self, path: Path, content: memoryview) -> None:
        self.path, self.model, self._own, self.data = path, content, content, DataFiles(path)

    def with_model(self, model: bytes) -> "ModelFiles":
        """For another model, whose external data are in these files, the one at `OWN_LOCATION` included."""
        other = copy.copy(self)
        other.model, other.data = memoryview(model), self.data.with_file(OWN_LOCATION, self._own)
        return other

    @property
    def contents(self) -> dict[str, memoryview]:
        """Of those that have been mapped, by location."""
        return {OWN_LOCATION: self._own, **self.data.contents}

    def content_of(self, location: str) -> memoryview:
        return self._own if location == OWN_LOCATION else self.data.content_of(location)

    def require_unchanged(self) -> None:
        require_unchanged_memory(self.contents.values())
