"""The files that a run writes, and which of the files that are there already it may replace."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from gptserve_model.errors import GptserveError
from gptserve_model.formats.kinds import is_checkpoint
from gptserve_model.loading import model_files
from gptserve_model.storage.files import ReplaceRefusedError, WriteError
from gptserve_model.storage.outputs import claim_checkpoint, refuse_existing, same_file
from gptserve_model.training.data.sources import Sources
from gptserve_model.training.lora.base import weights_digest
from gptserve_model.training.saving.adapter_file import adapter_digest, adapter_path, is_adapter_file
from gptserve_model.training.saving.backups import FileDigests, backups_of, make_backups, still_intact
from gptserve_model.training.saving.best_model import (
    checkpoint_bytes,
    holds_weights_of,
    write_adapter,
    write_checkpoint,
)
from gptserve_model.training.saving.metrics_log import is_log, is_picture, log_path, picture_path
from gptserve_model.training.saving.state import Manifest, State, has_adapter, read_manifest, state_path
from gptserve_model.training.settings import TrainSettings
from gptserve_model.weights import Weights

log = logging.getLogger(__name__)

# A merged model is many times the size of its adapter, so writing it is held to about 3% of a run.
TRAINING_SECONDS_PER_MERGE_SECOND = 30
# Set by hand, for a slow disk. It is used until the first merged model has been timed.
MERGED_BYTES_PER_SECOND = 2e8

SideFiles = dict[Path, Callable[[Path], object]]  # Each has the test of whether a run wrote it.


class RunFiles:
    """Saves a run's state and its best model. Only the leader has one, and only while it holds the lock."""

    def __init__(
        self,
        out: Path,
        inputs: list[Path],
        side_files: SideFiles,
        resuming: bool,
        overwrite: bool,
        clock: Callable[[], float],
    ) -> None:
        """Refuses, before any work is done, to start a new run over files that are there."""
        self.out = out
        self._inputs = inputs
        self._side_files = side_files
        self._resuming = resuming
        self._overwrite = overwrite
        self._clock = clock
        self._digests = FileDigests()
        self._manifest = Manifest()
        self._unsaved_state: State | None = None
        self._unsaved_best: tuple[State, Weights] | None = None
        self._next_merge_seconds = 0.0  # Until the run has lasted this long, a new best model waits.
        if resuming or overwrite:
            return
        if read_manifest(state_path(out)):
            raise GptserveError(f"{out} has a run already; give --resume to go on with it, or --overwrite")
        # An adapter may be all that its owner has kept of an earlier run.
        adapters = side_files.keys() & {adapter_path(out)}
        for path in (out, *adapters, *self._foreign_files()):
            refuse_existing(path)

    def take_over(self, state: State) -> None:
        """Keep a copy of all that the run is about to replace. Nothing is written before this."""
        out = self.out
        earlier = read_manifest(state_path(out)) or Manifest()
        manifest = state.manifest
        manifest.kept = still_intact(out.parent, earlier.kept, self._digests)
        if manifest.kept and state.status.settings.init:
            # The model from --init may be what a diverged run left, and improving on that proves nothing.
            manifest.initial_loss = earlier.initial_loss
        digest = self._digests.of(out) if out.exists() else None
        own_model = self._resuming and digest and (digest == earlier.written or holds_weights_of(out, state))
        manifest.written = digest if own_model else None

        # In a LoRA run in place, `out` is the base. Once that has a copy, which may be a link, the copy is.
        base = Path(state.base.location) if state.base else None
        has_copy = bool(digest and base and self._resuming and self._is_backup_of_out(base))
        is_base = bool(base and same_file(base, out) and not has_copy)
        is_kept = has_copy or digest in manifest.kept.values()
        replaced = [out] if digest and not own_model and (is_base or not is_kept) else []
        if replaced and not self._overwrite:
            raise GptserveError(
                f"{out} is not the model that the run in {state_path(out)} saved; move it away, "
                "or add --overwrite"
            )
        foreign_files = [path for path in self._foreign_files() if path.exists()]
        if self._overwrite and not self._resuming:
            replaced += [path for path in self._side_files if path.exists() and path not in foreign_files]
        if state.base:
            self._plan_merging(state)
            if self._resuming and not self._may_replace_adapter(state, earlier):
                foreign_files.append(adapter_path(out))
        # A run may start from a copy that an earlier one kept. That is then an input, and stays for good.
        for name in list(manifest.kept):
            if any(path.resolve() == out.with_name(name).resolve() for path in self._inputs):
                del manifest.kept[name]
        copies = dict(zip(replaced, make_backups(replaced), strict=True))
        if state.base and is_base:
            state.base = state.base.found_at(str(copies[out].absolute()))
            log.warning("The adapter needs its base model, which is kept for good as %s.", copies.pop(out))
        manifest.kept |= {copy.name: self._digests.of(copy) for copy in copies.values()}
        for path, copy in zip(foreign_files, make_backups(foreign_files), strict=True):
            log.warning("%s is damaged or is not from this run, so it is kept as %s.", path, copy)
        self._manifest = manifest
        self.report_backups()

    def _foreign_files(self) -> list[Path]:
        """The files that have the name of a side file, but that no run wrote."""
        return [
            path
            for path, is_ours in self._side_files.items()
            if os.path.lexists(path) and not (path.exists() and is_ours(path))
        ]

    def _is_backup_of_out(self, path: Path) -> bool:
        """Whether it has a backup's name, and what `out` has now."""
        is_named_so = bool(backups_of(self.out, [path.name])) and path.is_file()
        return is_named_so and self._digests.of(path) == self._digests.of(self.out)

    def _may_replace_adapter(self, state: State, earlier: Manifest) -> bool:
        """Whether the adapter's file, if a run wrote it, is this run's or has a backup already."""
        path = adapter_path(self.out)
        if not is_adapter_file(path):
            return True
        digest = adapter_digest(path)
        if digest in (earlier.written_adapter, *map(weights_digest, (state.best, state.trained))):
            state.manifest.written_adapter = digest
            return True
        return self._digests.of(path) in state.manifest.kept.values()

    def _plan_merging(self, state: State) -> None:
        """A LoRA run's first save is small, and would not show that its merged model has no room."""
        size, disk = checkpoint_bytes(state), shutil.disk_usage(self.out.parent)
        if disk.total and disk.free < size:  # Some mounts give zeros for every figure.
            raise WriteError(
                f"cannot write {self.out}: it takes {size / 1e6:,.0f} MB, "
                f"and the disk has {disk.free / 1e6:,.0f} MB free"
            )
        self._put_off_merging(state, size / MERGED_BYTES_PER_SECOND)

    def _put_off_merging(self, state: State, cost_seconds: float) -> None:
        self._next_merge_seconds = state.status.seconds + TRAINING_SECONDS_PER_MERGE_SECOND * cost_seconds

    def save(self, state: State, best: Weights | None = None) -> None:
        """Save the state, and then the model with the trained weights `best`, if there are new ones.

        In this order, the state always knows the model at `out`: by its digest, or by holding its weights.
        A file that another program has open is left to the next save, and so is a merged model that would
        cost too much of the run.
        """
        self._unsaved_state = state
        if best:
            self._unsaved_best = state, best
        with _leaving_refused_files():
            self._write_state()
            if state.status.seconds >= self._next_merge_seconds:
                self._write_best()

    def save_state(self, state: State) -> None:
        """Save the state alone, which is all that --resume needs."""
        self._unsaved_state = state
        with _leaving_refused_files():
            self._write_state()

    def finish(self) -> None:
        """Write whatever a save has left."""
        try:
            self._write_state()
            self._write_best()
        except ReplaceRefusedError as error:
            raise GptserveError(f"{error}. Close it, and give the command again with --resume") from None

    def salvage(self) -> None:
        """After a failure, write the best model if it was put off. The state may be spoilt, and is left."""
        if self._unsaved_state:
            return
        try:
            self._write_best()
        except WriteError as error:
            log.warning("The best model is only in %s: %s.", state_path(self.out), error)

    def _write_state(self) -> None:
        if self._unsaved_state:
            self._unsaved_state.save(state_path(self.out))
            self._unsaved_state = None

    def _write_best(self) -> None:
        if not self._unsaved_best:
            return
        state, best = self._unsaved_best
        if state.adapter:
            started = self._clock()
            self._manifest.written = write_checkpoint(state, best, self.out)
            self._manifest.written_adapter = write_adapter(state, best, self.out)
            self._put_off_merging(state, self._clock() - started)
        else:
            self._manifest.written = write_checkpoint(state, best, self.out)
        self._unsaved_best = None

    def discard_backups(self) -> None:
        """Remove the copies of what the run replaced, now that it has ended well."""
        for name in still_intact(self.out.parent, self._manifest.kept, self._digests):
            with suppress(OSError):  # On Windows it may be open.
                self.out.with_name(name).unlink()
                del self._manifest.kept[name]

    def report_backups(self) -> None:
        """Tell the user where the model that the run replaced is kept."""
        kept = self._manifest.kept
        for copy in backups_of(self.out, kept) or backups_of(state_path(self.out), kept):
            log.warning("What was there before is kept as %s until a run ends well.", copy)


@contextmanager
def _leaving_refused_files() -> Iterator[None]:
    try:
        yield
    except ReplaceRefusedError as error:
        log.warning("Training goes on, and the next save tries again: %s.", error)


@contextmanager
def claim_run_files(
    out: Path,
    sources: Sources,
    settings: TrainSettings,
    resume: bool,
    overwrite: bool,
    clock: Callable[[], float],
) -> Iterator[RunFiles]:
    """Lock the run's files. However it ends, the log says where an earlier model is."""
    inputs = [*sources.inputs, *(path for path in sources.logs if not is_log(path))]
    base = model_files(settings.init) if settings.init else []
    in_place = len(base) == 1 and same_file(base[0], out) and out.is_file() and is_checkpoint(out)
    lora = bool(settings.lora) or (resume and has_adapter(state_path(out)))
    side_files = _side_files(out, lora)
    with claim_checkpoint(out, inputs if in_place else inputs + base, beside=side_files):
        resuming = resume and state_path(out).exists()
        files = RunFiles(out, inputs + base, side_files, resuming, overwrite, clock)
        try:
            yield files
        except Exception as error:
            if not isinstance(error, WriteError):
                files.salvage()
            raise
        finally:
            files.report_backups()


def without_own_files(sources: Sequence[Path], out: Path) -> list[Path]:
    """`sources` without what the run wrote, which a pattern such as texts/* also matches on resuming."""
    own = [path for path, is_ours in _side_files(out, lora=True).items() if path.is_file() and is_ours(path)]
    models = [out, *backups_of(out, (source.name for source in sources))]
    own += [path for path in models if path.is_file() and is_checkpoint(path)]
    own += [out.parent / name for name in (read_manifest(state_path(out)) or Manifest()).kept]
    return [source for source in sources if not any(same_file(source, path) for path in own)] or [*sources]


def _side_files(out: Path, lora: bool) -> SideFiles:
    """The files that go beside a checkpoint."""
    files: SideFiles = {state_path(out): read_manifest, log_path(out): is_log, picture_path(out): is_picture}
    return files | ({adapter_path(out): is_adapter_file} if lora else {})
