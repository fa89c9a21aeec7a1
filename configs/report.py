"""The settings of the report. Changing one recomputes nothing."""

from chiscope.configs.section import Section


class Report(Section):
    """What the page shows beside the statistics."""

    examples: bool = False
    """Whether the page quotes documents. Pages get shared, so by default it holds no such text."""
