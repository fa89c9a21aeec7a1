"""The settings of the statistics. Changing one recaptures nothing."""

from chiscope.configs.section import Section


class Analysis(Section):
    """Thresholds and sample sizes of the statistics."""
