"""Whether the measurements can be trusted, and what produced them."""

from collections import defaultdict

from chiscope.report.blocks import (
    Block,
    Cell,
    Folded,
    Formats,
    Noted,
    Section,
    Table,
    figures_of,
    number,
    percent,
)
from chiscope.store.tables import Results, Row

_COUNTS = {
    "Drawn": ("drawn", ",.0f"),
    "Empty": ("empty", ",.0f"),
    "Too short": ("too_short", ",.0f"),
    "Used": ("documents", ",.0f"),
    "Independent": ("units", ",.0f"),
    "Tokens": ("tokens", ",.0f"),
    "Sinks": ("sinks", ",.0f"),
}
_TEXT = {
    "L0": ("l0", ".1f"),
    "Explained variance": ("explained_variance", ".2f"),
    "Median tokens": ("median_tokens", ",.0f"),
    "Concepts per document": ("concepts_per_document", ",.0f"),
    "Cut off": ("cut_off_share", ".0%"),
    "Loops": ("loop_share", ".1%"),
    "Median NLL": ("median_nll", ".2f"),
    "Garbled": ("garbled_share", ".1%"),
}
_DRIFT = {
    "Documents": ("documents", ",.0f"),
    "Concepts": ("concepts", ",.0f"),
    "Median |Δ ln χ|": ("median_abs_change", ".4f"),
    "sd of r from float8": ("r_change_sd", ".4f"),
    "sd of r from sampling": ("r_noise_sd", ".4f"),
}
_SOURCES = {
    "Documents": ("documents", ",.0f"),
    "Tokens": ("tokens", ",.0f"),
    "Share of activation": ("activation_share", ".1%"),
}


def section(results: Results) -> Section:
    sets = [results.row("fit", set=row["set"]) | row for row in results.rows("sets")]
    omissions = _omissions(results)
    fit = (
        "A set whose L0 or explained variance is far from the reference's is text that the SAE "
        "reads less well. Garbled text has a mean NLL above held-out's percentile "
        f"{results.settings.garbled_percentile:g}."
    )
    blocks: list[Block | None] = [
        _by_set("Each set's text", "" if results.dictionary.is_annotator else fit, sets, _TEXT),
        _by_set(
            "Documents",
            f"Those with under {results.study['min_tokens']} counted tokens are skipped. "
            "Duplicates and clusters count once as independent. Sinks are tokens whose huge "
            "activations are left out.",
            sets,
            _COUNTS,
        ),
        _by_set(
            "What float8 changed",
            "A sample was also captured in 16 bits. Rounding matters little while its sd of r is "
            "well under that from sampling.",
            results.rows("drift"),
            _DRIFT,
        ),
        _provenance(results),
        Folded([omissions], f"What was left out, and why ({len(omissions.rows)})"),
        Folded([_rollouts(results)], "How rollouts were sampled"),
        Folded([_sources(results)], "The sources of each set"),
        Folded([_settings(results)], "Settings"),
    ]
    return Section(blocks, "health", "Health")


def _by_set(title: str, reading: str, rows: list[Row], columns: Formats) -> Table:
    known = {h: c for h, c in columns.items() if any(row.get(c[0]) is not None for row in rows)}
    cells: list[list[Cell]] = [[row["set"], *figures_of(row, known)] for row in rows]
    return Table(title, reading, ["Set", *known], cells)


def _provenance(results: Results) -> Table:
    manifest = results.run.manifest
    kind = "Annotator" if results.dictionary.is_annotator else "SAE"
    facts: dict[str, Cell] = {kind: Noted(results.name, f"{results.width:,} concepts")}
    if row := results.row("calibration"):
        error = percent(row["precision_error"], 1)
        l0, variance = number(row["l0"], ".1f"), number(row["explained_variance"], ".2f")
        bos = "after a BOS" if row["prepend_bos"] else "with no BOS"
        facts |= {
            "Encoder model": Noted(row["model"], row["revision"] or ""),
            "Read at": f"{row['hook']}, up to {row['max_tokens']:,} tokens, {bos}",
            "Precision": f"{row['precision']}, {error} away from float32",
            "Fit on the calibration text": f"L0 {l0}, explained variance {variance}",
            "Hardware": row["hardware"],
        }
    versions = manifest.provenance.get("versions", {})
    facts["Software"] = ", ".join(f"{name} {version}" for name, version in versions.items())
    facts["Fingerprint of the results"] = manifest.version
    rows = [[name, fact] for name, fact in facts.items() if fact]
    return Table("What produced this run", "", [], rows, words=(0, 1))


def _omissions(results: Results) -> Table:
    statistics = defaultdict(list)
    for row in results.rows("omissions"):
        statistics[row["set"], row["reason"]].append(row["statistic"])
    rows = [[name, "; ".join(left), reason] for (name, reason), left in statistics.items()]
    return Table("", "", ["Set", "Left out", "Reason"], rows, words=(0, 1, 2))


def _rollouts(results: Results) -> Table:
    rows: list[list[Cell]] = [
        [
            Noted(row["set"], ", ".join(filter(None, (row.get("mode"), row.get("steer"))))),
            Noted(row["model"], row["revision"] or ""),
            *(row["engine"], row["start"] or "", " ".join(row["stop"])),
            *(number(row["length"]), percent(row["retokenized_share"])),
        ]
        for row in results.rows("rollouts")
    ]
    return Table(
        "",
        "At temperature 1, with no top-k or top-p. The last column is the share whose "
        "text the generator's own tokenizer splits differently from how it was written.",
        ["Set", "Generator", "Engine", "Starts after", "Stops at", "Length", "Retokenized"],
        rows,
        words=range(5),
    )


def _sources(results: Results) -> Table:
    rows: list[list[Cell]] = [
        [row["set"], row["source"], *figures_of(row, _SOURCES)] for row in results.rows("sources")
    ]
    reading = "Each source's own χ is in the table source_chi."
    return Table("", reading, ["Set", "Source", *_SOURCES], rows, words=(0, 1))


def _settings(results: Results) -> Table:
    """Where the corpora lie is left out, since the page gets shared."""
    keys = ("held_out", "match", "min_tokens", "window", "sink_ratio", "seed")
    settings = {key: results.study[key] for key in keys}
    settings |= {f"analysis.{key}": value for key, value in results.study["analysis"].items()}
    return Table("", "", [], [[key, str(value)] for key, value in settings.items()], words=(0, 1))
