"""The settings of the report. Changing one recomputes nothing."""

from chiscope.configs.section import Section


class Report(Section):
    """What the page shows beside the statistics."""

    examples: bool = False
    """Whether the page quotes documents. Pages get shared, so by default it quotes none."""
    labels: str | dict[str, str] | None = None
    """A file or folder of concept labels, such as a Neuronpedia export; or one per SAE, by name."""
    figures: bool = True
    """Whether the main figures are also saved under `figures/`, which takes most of the time."""
