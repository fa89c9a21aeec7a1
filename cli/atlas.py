"""The commands for building a concept library, and for reading corpora in its concepts."""

from typing import TYPE_CHECKING

import typer

from chiscope.cli.arguments import Config, Overrides, resumable
from chiscope.cli.console import console, plain_table
from chiscope.configs.atlas import Annotation, Atlas
from chiscope.configs.loading import load

if TYPE_CHECKING:
    from chiscope.report.blocks import Table

commands = typer.Typer()


@commands.command()
def atlas(config: Config, overrides: Overrides = None) -> None:
    """Build a library of readable concepts from a corpus, and train an annotator for it."""
    settings = load(Atlas, "atlas", config, overrides or [])
    from chiscope.cli.bars import Bars
    from chiscope.cluster.atlas import run_atlas
    from chiscope.concepts.atlas.stored import LIBRARY, PAGE
    from chiscope.report.atlas import summary

    with resumable():
        built = run_atlas(settings, Bars())
    headline, tables = summary(built)
    console.print(f"\n{headline}")
    for table in filter(None, tables):
        _print(table)
    console.print(f"\nLibrary: {built.folder.url(LIBRARY)}\nPage: {built.folder.url(PAGE)}")


@commands.command()
def annotate(config: Config, overrides: Overrides = None) -> None:
    """Give each chunk of some corpora its concepts, with an atlas's annotator."""
    settings = load(Annotation, "annotate", config, overrides or [])
    from chiscope.cli.bars import Bars
    from chiscope.cluster.atlas import run_annotation
    from chiscope.concepts.atlas.annotations import INDEX
    from chiscope.store.folder import Folder

    with resumable():
        chunks = run_annotation(settings, Bars())
    for name, count in chunks.items():
        console.print(f"{name}: {count:,} chunks")
    console.print(f"Their files are listed in {Folder(settings.output).url(INDEX)}")


def _print(block: "Table") -> None:
    table = plain_table(*block.head)
    for place in block.words:
        table.columns[place].justify = "left"
    for row in block.rows:
        table.add_row(*map(str, row))
    console.print(f"\n{block.title}")
    console.print(table, soft_wrap=False)
