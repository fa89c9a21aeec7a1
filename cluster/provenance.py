"""What produced a run: its manifest, and the tables that describe capture and sampling."""

import json
import platform
from dataclasses import asdict
from importlib.metadata import version

import pyarrow as pa
import pyarrow.compute as pc

from chiscope.analysis.drift import drift_table
from chiscope.cluster.plan import Plan
from chiscope.cluster.records import Records
from chiscope.concepts.atlas.stored import StoredAtlas
from chiscope.configs.version import VERSION
from chiscope.store.hashing import fingerprint
from chiscope.store.results import Manifest
from chiscope.store.texts import TEXTS

_LIBRARIES = ("torch", "transformers", "sae-lens", "ray", "pyarrow", "numpy", "scipy")
_ANALYSIS_KEYS = {"reference", "held_out", "match", "seed", "analysis"}
_FIT = pa.schema(
    {"set": pa.string(), "documents": pa.int64(), "tokens": pa.int64()}
    | dict.fromkeys(("l0", "explained_variance"), pa.float64())
)
_ROLLOUTS = pa.schema(
    dict.fromkeys(("set", "mode", "steer", "model", "revision", "engine", "start"), pa.string())
    | {"stop": pa.list_(pa.string()), "length": pa.int64(), "retokenized_share": pa.float64()}
)


def manifest_of(plan: Plan) -> Manifest:
    study, inputs = plan.study, plan.inputs
    dictionaries = {name: Records(plan).stored_dictionary(name) for name in inputs.dictionaries}
    settings = study.model_dump(mode="json")
    analysis = {key: settings[key] for key in _ANALYSIS_KEYS}
    provenance = {
        "model": asdict(inputs.model) if inputs.requests else None,
        "annotator": asdict(inputs.annotation.annotator) if inputs.annotation else None,
        "generators": {name: asdict(model) for name, model in inputs.generators.items()},
        "dictionaries": {name: asdict(each) for name, each in plan.dictionaries().items()},
        "versions": {"chiscope": VERSION, "python": platform.python_version()}
        | {name: version(name) for name in _LIBRARIES},
    }
    name = fingerprint(VERSION, analysis, dictionaries, list(study.sets), list(dictionaries))
    return Manifest(name, settings, study.reference, study.held_out_set, dictionaries, provenance)


def provenance_tables(plan: Plan, dictionary: str) -> dict[str, pa.Table]:
    rollouts = [_rollouts(plan, name) for name in plan.study.sets if plan.is_models_text(name)]
    tables = {"rollouts": pa.Table.from_pylist(rollouts, _ROLLOUTS)}
    if dictionary in plan.inputs.requests:
        return tables | _capture_tables(plan, dictionary)
    assert plan.inputs.annotation
    annotator = plan.inputs.annotation.annotator
    labellers = pc.unique(StoredAtlas(annotator.folder).table("library")["labelled_by"])
    outputs = annotator.outputs().replace_schema_metadata()
    by = pa.repeat(", ".join(labellers.drop_null().to_pylist()), len(outputs))
    return tables | {"library": outputs.append_column("labelled_by", by)}


def _capture_tables(plan: Plan, dictionary: str) -> dict[str, pa.Table]:
    calibration, records = plan.dictionaries()[dictionary].calibration, Records(plan)
    mode, model = calibration.mode, plan.inputs.model
    capture = {
        "model": model.name,
        "revision": model.identity,
        "hook": calibration.hook,
        "concepts": calibration.width,
        "max_tokens": mode.max_tokens,
        "prepend_bos": mode.prepend_bos,
        "precision": mode.precision,
        "precision_error": calibration.error,
        "layout": mode.layout,
        "fast_encoder": calibration.fast_encoder,
        "l0": calibration.l0,
        "explained_variance": calibration.explained_variance,
        "hardware": calibration.hardware,
    }
    jobs = (plan.fit_job(dictionary, name) for name in plan.study.sets)
    fits = [plan.folder.read_json(job.file) | {"set": job.set} for job in jobs]
    sample = records.stored_dictionary(dictionary, in_16_bits=True) if mode.float8 else None
    return {
        "calibration": pa.Table.from_pylist([capture]),
        "fit": pa.Table.from_pylist(fits, _FIT),
        "drift": drift_table(
            plan.folder, plan.study, records.stored_dictionary(dictionary), sample
        ),
    }


def _rollouts(plan: Plan, name: str) -> dict[str, object]:
    shards = [
        plan.folder.read_parquet(shard.file(TEXTS), ["index", "retokenized"]).slice(
            0, stop - shard.start
        )
        for shard, stop in plan.slices(name)
    ]
    sampling = [json.loads(shard.schema.metadata[b"sampling"]) for shard in shards]
    generator = plan.inputs.generators[name]
    return sampling[0] | {  # type: ignore[no-any-return]
        "set": name,
        "mode": getattr(plan.study.sets[name], "mode", "shards"),
        "steer": ", ".join(map(str, getattr(plan.study.sets[name], "steer", ()))) or None,
        "model": generator.name,
        "revision": generator.identity,
        "engine": ", ".join(sorted({each["engine"] for each in sampling})),
        "length": max(each["length"] for each in sampling),
        "retokenized_share": pc.mean(pa.concat_tables(shards)["retokenized"]).as_py(),
    }
