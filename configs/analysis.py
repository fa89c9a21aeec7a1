"""The settings of the statistics. Changing one recaptures nothing."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from chiscope.configs.section import Section

Share = Annotated[float, Field(gt=0, lt=1)]


class Analysis(Section):
    """Thresholds and sample sizes of the statistics."""

    min_documents: Annotated[int, Field(ge=2)] = 50
    """A set with fewer documents in a view leaves that view."""
    log_chi_floor: float = -5
    """A concept whose ln χ is below this is missing, and is neither classed nor in the slope."""
    min_firing: PositiveFloat = 40
    """The firing documents that a slope or two-corpus concept must expect in the smaller sample."""
    length_bins: tuple[PositiveInt, ...] = (30, 100, 300)
    """The token counts at which length matching starts a new bin."""
    garbled_percentile: Annotated[float, Field(gt=0, le=100)] = 99
    """A document is garbled if its mean NLL is above this percentile of the held-out set's."""
    loop_share: Annotated[float, Field(gt=0, le=1)] = 0.6
    """A document loops if at least this share of the 4-grams in its last 256 tokens are repeats."""
    count_control_draws: PositiveInt = 20
    """The random draws over which the count control is averaged."""
    groups: Annotated[int, Field(ge=16)] = 256
    """The groups into which documents are dealt for resampling. Memory grows with it."""
    resamples: Annotated[int, Field(ge=40)] = 1000
    """Bootstrap resamples."""
    splits: PositiveInt = 50
    """The random splits into halves over which a set's noise is averaged."""
    reruns: Annotated[int, Field(ge=2)] = 100
    """Noise reruns, each of which redoes the classes and lists."""
    rerun_share: Share = 0.8
    """The share of both sides that a noise rerun keeps."""
    false_discovery_rate: Share = 0.05
    """A concept or family has moved if its q is below this."""
    random_concepts: PositiveInt = 80
    """The length of a random list."""
    extreme_concepts: PositiveInt = 50
    """The length of a list of the concepts that moved most, or of those with the most extreme r."""
    extreme_firing: PositiveInt = 50
    """The firing documents that the filtered extreme lists ask for."""
    top_concepts: PositiveInt = 10
    """The length of the lists of most and least covered concepts, and of χ-mass movers."""
    controls: PositiveInt = 4
    """Unmoved concepts per set, of about the χ-mass movers' frequency."""
    curve_ranks: PositiveInt = 512
    """Concepts per bin of a rank curve."""
    ratio_bins: PositiveInt = 20
    """Bins of a ratio curve."""
    family_size: Annotated[int, Field(ge=2)] = 32
    """The rough number of concepts in a family."""
    max_sources: PositiveInt = 64
    """How many of a set's sources get a χ of their own. Smaller ones are pooled."""

    @field_validator("length_bins")
    @classmethod
    def _ascending(cls, edges: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(edges)))

    @property
    def length_bin_count(self) -> int:
        """The last bin holds the documents that were cut off."""
        return len(self.length_bins) + 2
