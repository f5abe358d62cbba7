"""From the models that a server is given to a catalog of them, which watchers keep current."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from os import PathLike
from pathlib import Path

from gptserve.backends.settings import RunnerSettings
from gptserve.engine.engine import Engine
from gptserve.engine.time_slicer import TimeSlicer
from gptserve.hosting.catalog import Catalog
from gptserve.hosting.model_files import Models, model_at, models_in
from gptserve.hosting.names import ServedNames, refuse_twins
from gptserve.hosting.runners import Source
from gptserve.hosting.startup import start_engine
from gptserve.hosting.watcher import Watcher
from gptserve_model.formats.huggingface.folder import is_model_folder
from gptserve_model.formats.kinds import is_checkpoint
from gptserve_model.importing.settings import ImportSettings
from gptserve_model.sources import Location, folders_of, is_foreign, location_of

log = logging.getLogger(__name__)


@contextmanager
def open_catalog(
    given: "Source | list[str]", importing: ImportSettings, settings: RunnerSettings, max_queue: int
) -> Iterator[Catalog]:
    """Each is a model or a folder of models. A folder or a single file is watched for changes."""
    sources: Sequence[Source] = (given or [None]) if isinstance(given, list) else [given]
    lineup = _Lineup(sources, importing, settings, max_queue)
    with ExitStack() as watchers:
        for rank, source in enumerate(sources):
            if watcher := lineup.serve(rank, source):
                watchers.enter_context(closing(watcher))
        yield lineup.catalog


class _Lineup:
    """Names a server's models, and loads them one at a time. They are listed in the order given."""

    def __init__(
        self, sources: Sequence[Source], importing: ImportSettings, settings: RunnerSettings, max_queue: int
    ) -> None:
        self._ranks: dict[str, int] = {}
        self.catalog = Catalog(lambda name: self._ranks.get(name, 0))
        self._start = partial(start_engine, settings=settings, max_queue=max_queue, time_slicer=TimeSlicer())
        self._importing, self._has_foreign = importing, any(map(_is_foreign, sources))
        self._loading = threading.Lock()

        locations = [(source, location) for source in sources if (location := _location(source))]
        refuse_twins(locations)
        self._singles = {location for source, location in locations if not _folder(source)}
        self._names = ServedNames()
        folders = filter(None, map(_folder, sources))
        inside = [(*folders_of(folder), name) for folder in folders for name in models_in(folder, {})]
        self._names.assign({*self._singles, *inside})

    def serve(self, rank: int, source: Source) -> Watcher | None:
        """Load what a source has now, and return the watcher that follows it, if it can change."""
        if folder := _folder(source):
            return self._serve_folder(rank, folder)
        name, path, watcher = None, _path(source), None
        if location := _location(source):
            name = self._names.assign([location])[location]
        if name and path and path.is_file():
            watcher = self._file_watcher(path, name)
        engine = self._load(source, name)
        self._ranks[engine.model.name] = rank
        self.catalog.put(engine.model.name, engine)
        if watcher:
            watcher.start(already_loaded=True)
        return watcher

    def _file_watcher(self, path: Path, name: str) -> Watcher:
        def find(_: Models) -> Models:
            return {name: found.popitem()[1]} if (found := dict(model_at(path))) else {}

        # An import may take longer than its script's time between saves, so it checks its own reading.
        return Watcher(self.catalog, find, self._load, reads_whole=not is_checkpoint(path))

    def _serve_folder(self, rank: int, folder: Path) -> Watcher:
        listed: Models = {}
        folders = folders_of(folder)  # If it is a link that is later moved, its models keep their names.

        def find(_: Models) -> Models:
            nonlocal listed
            listed = models_in(folder, listed)
            versions = {(*folders, name): version for name, version in listed.items()}
            names = self._names.assign(versions.keys() - self._singles)
            self._ranks.update(dict.fromkeys(names.values(), rank))
            return {name: versions[location] for location, name in names.items()}

        watcher = Watcher(self.catalog, find, self._load)
        watcher.start(already_loaded=False)
        log.info("Watching %s for .safetensors checkpoints and Hugging Face folders.", folder)
        return watcher

    def _load(self, source: Source, name: str | None) -> Engine:
        """The options of an import are for the files that need them. If there is none, they are refused."""
        importing = ImportSettings() if self._has_foreign and not _is_foreign(source) else self._importing
        with self._loading:  # Memory is at its peak during a load.
            return self._start(source, importing, name=name)


def _path(source: Source) -> Path | None:
    return Path(source).expanduser() if source and isinstance(source, str | PathLike) else None


def _folder(source: Source) -> Path | None:
    """Its path, if it is a folder of models."""
    path = _path(source)
    return path if path and path.is_dir() and not is_model_folder(path) else None


def _is_foreign(source: Source) -> bool:
    path = _path(source)
    return bool(path and is_foreign(path))


def _location(source: Source) -> Location | None:
    """A live module has none, and brings its own name."""
    if folder := _folder(source):
        return (*folders_of(folder), "")  # It has no name itself, so run/ is no twin of run.safetensors.
    return location_of(source) if source is None or isinstance(source, str | PathLike) else None
