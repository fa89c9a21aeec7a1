"""What every command's run has: a claimed folder, a journal, and Ray once there is work for it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Self

from tokenizers import Tokenizer

from chiscope.cluster.corpora import Corpora, Slice
from chiscope.cluster.journal import Journal
from chiscope.cluster.progress import Progress
from chiscope.cluster.session import ray_session
from chiscope.configs.cluster import Cluster
from chiscope.configs.sets import CorpusSet, MixSet
from chiscope.store.corpus.sets import CorpusDraw
from chiscope.store.output import ENTRIES, STUDY, Output, output_folder, own_paths

if TYPE_CHECKING:
    from chiscope.cluster.compute import Compute


class Job:
    """A context manager. Nothing is written before it is entered."""

    def __init__(
        self,
        output: str,
        settings: Cluster,
        progress: Progress | None = None,
        entries: Sequence[str] = (),
        command: str = STUDY,
        set_of: Callable[[str], str | None] = lambda message: None,
    ) -> None:
        """`entries` are the files and folders that it writes beside those of a study."""
        self.folder, self.settings = output_folder(output, command), settings
        self.entries, self.command = (*ENTRIES, *entries), command
        self.progress = Journal(self.folder, progress or Progress(), set_of)
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self.output = Output.claim(self.folder, self.entries, self.command)
        self._stack.enter_context(self.progress.running())
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @cached_property
    def compute(self) -> "Compute":
        self._stack.enter_context(ray_session())
        from chiscope.cluster.compute import Compute  # it imports Ray, which the session sets up

        compute = Compute(self.settings, self.output, self.progress)
        self._stack.callback(compute.pool.release)
        return compute

    def find(
        self, specs: Mapping[str, CorpusSet | MixSet], seed: int = 0, characters: int = 1 << 16
    ) -> dict[str, CorpusDraw]:
        """Lists each corpus and reads its first rows, so a mistake shows before any writing.

        Documents will be cut at `characters`.
        """
        own = own_paths(self.folder, self.entries)
        draws = {n: CorpusDraw(n, spec, characters, seed, own) for n, spec in specs.items()}
        for draw in draws.values():
            draw.peek()
        return draws

    def read(
        self,
        draws: Mapping[str, CorpusDraw],
        tokenizer: Callable[[], Tokenizer],
        shard_size: int = 1024,
    ) -> dict[str, list[Slice]]:
        """Each corpus's text shards, stored. The tokenizer is loaded only to weigh a mix."""
        size = self.settings.shard_documents or shard_size
        corpora = Corpora(self.folder, draws, lambda: size, cache(tokenizer))
        corpora.refresh()
        while corpora.unsurveyed():
            self.compute.survey(corpora)
            corpora.refresh()
        for note in corpora.notes():
            self.progress.note(note)
        if corpora.unread():
            self.compute.draw(corpora)
            corpora.refresh()
        return {name: corpora.slices(name) for name in draws}
