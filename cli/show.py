"""`chiscope show`: a concept's strongest windows in each set."""

from typing import Annotated

import typer
from rich.text import Text

from chiscope.cli.arguments import OutputUrl
from chiscope.cli.console import console
from chiscope.configs.errors import UserError, suggestion

_ENOUGH = 2000


def show(
    output: OutputUrl,
    concept: Annotated[int, typer.Argument(metavar="CONCEPT", help="A concept's id.")],
    sets: Annotated[
        list[str] | None, typer.Option("--set", help="Only this set. It may be repeated.")
    ] = None,
    count: Annotated[int, typer.Option(min=1, help="Windows per set.")] = 5,
    sae: Annotated[
        str | None, typer.Option(help="Which SAE or annotator, if the study has several.")
    ] = None,
    search_all: Annotated[
        bool, typer.Option("--all", help=f"Search every document, not about {_ENOUGH:,} a set.")
    ] = False,
) -> None:
    """Print the windows of text in which a concept peaks highest."""
    from chiscope.report.text import visible
    from chiscope.store import Run
    from chiscope.store.examples import strongest_examples
    from chiscope.store.tables import Results

    run = Run(output)
    if sae is None and len(run.dictionaries) > 1:
        raise UserError(f"Choose an SAE with --sae: {', '.join(run.dictionaries)}.")
    results = Results(run, _known("SAE", sae or run.dictionaries[0], run.dictionaries))
    if not 0 <= concept < results.width:
        raise UserError(f"There is no concept {concept}. Ids run from 0 to {results.width - 1}.")
    for row in results.rows("library", concept=concept) or results.rows("names", concept=concept):
        if row["name"]:
            score = f", score {row['score']:.2f}" if row.get("score") is not None else ""
            source = f" from {row['source']}" if "source" in row else ""
            console.print(visible(f"{row['name']} ({row['description']})"), style="bold")
            console.print(visible(f"Model-labelled by {row['labelled_by']}{source}{score}."))
    for name in [_known("set", name, results.sets) for name in sets or results.sets]:
        own = results.row("chi", concept=concept, window="all", set=name)
        firing, documents = own["firing_documents"], results.row("sets", set=name)["documents"]
        facts = f"χ {own['chi']:.3g}, fires in {firing:,} of {documents:,} documents"
        console.print(Text.assemble("\n", (visible(name), "bold"), f": {facts}"))
        if not firing:
            continue
        enough = None if search_all else _ENOUGH
        found = strongest_examples(run.folder, results.dictionary, name, [concept], count, enough)
        for peak, *texts in found.by_concept[concept]:
            before, token, after = map(visible, texts)
            marked = (f"«{token}»", "bold reverse")
            console.print(Text.assemble((f"{peak:8.3g}  ", "dim"), before, marked, after))
        if found.documents < documents:
            searched = f"The strongest of the first {found.documents:,}; --all searches every one."
            console.print(f"{'':10}{searched}", style="dim")


def _known(what: str, name: str, choices: list[str]) -> str:
    if name not in choices:
        raise UserError(f"The run has no {what} {name!r}. {suggestion(name, choices)}")
    return name
