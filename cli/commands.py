"""The commands. Each imports what it needs as it runs, so that `--help` and mistakes are quick."""

import sys
from typing import Annotated

import typer

from chiscope.cli import atlas, rollouts, saes
from chiscope.cli.arguments import OutputUrl, Overrides, resumable
from chiscope.cli.console import console, errors
from chiscope.cli.show import show
from chiscope.configs.errors import UserError
from chiscope.configs.loading import load_study
from chiscope.configs.version import VERSION

app = typer.Typer(
    help="Find the concepts that a language model writes about more, or less, than its data does.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

StudyName = Annotated[
    str, typer.Argument(metavar="STUDY", help="A YAML file, or a bundled study such as `demo`.")
]


@app.callback(invoke_without_command=True)
def options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if version:
        console.print(f"chiscope {VERSION}")
        raise typer.Exit


@app.command()
def run(study: StudyName, overrides: Overrides = None) -> None:
    """Run a study, or resume it, and write its tables and report."""
    settings = load_study(study, overrides or [])
    from chiscope.cli.bars import Bars
    from chiscope.cluster.study import run_study

    with resumable():
        finished = run_study(settings, Bars())
    from chiscope.cli.summary import print_summary

    print_summary(finished)


@app.command()
def plan(study: StudyName, overrides: Overrides = None) -> None:
    """Check a study, and show what is stored of it and what is left. It writes nothing."""
    settings = load_study(study, overrides or [])
    from chiscope.cli.overview import print_estimate, print_outlook
    from chiscope.cluster.outlook import outlook
    from chiscope.cluster.plan import Plan

    print_outlook(outlook(planned := Plan(settings)))
    if settings.naming:
        from chiscope.cluster.naming import estimate

        print_estimate(settings.naming, *estimate(planned))


@app.command()
def status(output: OutputUrl) -> None:
    """Show how far a run is, during it or after it, from storage alone."""
    from chiscope.cli.overview import print_status
    from chiscope.store.folder import Folder
    from chiscope.store.status import read_status

    print_status(*read_status(Folder(output)))


@app.command()
def report(output: OutputUrl) -> None:
    """Build a finished run's report again, from its tables alone."""
    from chiscope.report.page import write_report
    from chiscope.store import Run

    console.print(write_report(Run(output)))


app.command()(show)
for _module in (rollouts, saes, atlas):
    app.add_typer(_module.commands)


def main() -> None:
    try:
        app(prog_name="chiscope")
    except UserError as error:
        errors.print(f"Error: {error}", style="red")
        sys.exit(2)
