"""Finds models and SAEs, and pins them to one revision, without loading any weights."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from chiscope.configs import bundled
from chiscope.configs.errors import UserError, first_line, suggestion
from chiscope.store.folder import Folder
from chiscope.store.hashing import fingerprint
from chiscope.store.mirror import checkpoint_files, local_copy
from chiscope.store.storage import version_of

_HASHED_BYTES = 1 << 26
_WITH_HOOK = re.compile(r"([^#]+)#([a-z_][\w.]*\.\d+[\w.]*)")


@dataclass(frozen=True)
class ModelRef:
    name: str
    """A hub name, an absolute folder or a URL."""
    revision: str | None
    """The commit of a hub model."""
    identity: str
    """Changes whenever the weights or the tokenizer do."""

    def local_name(self) -> str:
        """What `transformers` and vLLM load on this machine."""
        return str(local_copy(self.name, self.identity))


@dataclass(frozen=True)
class SaeRef:
    name: str
    """As the study gives it: a folder, a bundled SAE or `release:id`."""
    folder: str | None
    identity: str
    model: str | None
    context: int | None
    l0: float | None
    """The mean number of active latents that the SAE's makers state."""
    width: int | None = None
    hook: str | None = None
    """What it reads, if its name ends in `#hook`. Otherwise its own config says so."""

    @property
    def source(self) -> str:
        """The name without the hook."""
        return self.name.removesuffix(f"#{self.hook}") if self.hook else self.name

    def check_ids(self, key: str, concepts: Sequence[int]) -> None:
        if self.width and (highest := max(concepts, default=0)) >= self.width:
            raise UserError(
                f"{key}: there is no concept {highest}. Ids run from 0 to {self.width - 1}."
            )

    def local_folder(self) -> Path | None:
        """A bundled SAE is looked up in each worker's own copy of chiscope."""
        return bundled.SAES.get(self.source) or (
            local_copy(self.folder, self.identity) if self.folder else None
        )


def find_model(name: str) -> ModelRef:
    """Resolves a folder, a hub name, `name@revision` or a TransformerLens name."""
    if folder := _folder(name):
        if "config.json" not in checkpoint_files(folder):
            raise UserError(f"{folder} is no model folder: it has no config.json.")
        return ModelRef(folder, None, _folder_identity(folder))
    if name.startswith(("/", ".", "~")):
        raise UserError(f"{name}: no such model folder.")
    repository, _, revision = name.partition("@")
    if "/" not in repository:
        repository = _hub_name(repository)
    try:
        config = hf_hub_download(repository, "config.json", revision=revision or None)
    except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError) as error:
        if "/" in name and Path(name).parent.is_dir():
            raise UserError(f"{name}: no such model folder.") from None
        raise UserError(
            f"{name} is neither a folder nor a model that can be fetched from Hugging Face "
            f"({first_line(error)}). Check the name, and for a gated model, HF_TOKEN."
        ) from None
    commit = Path(config).parent.name
    return ModelRef(repository, commit, commit)


def find_sae(name: str) -> SaeRef:
    """Resolves a SAELens folder, a bundled SAE, `release:id` or `owner/repository:folder`."""
    if (hooked := _WITH_HOOK.fullmatch(name)) and not Path(name).expanduser().is_dir():
        found, hook = find_sae(hooked[1]), hooked[2]
        return replace(found, name=name, identity=fingerprint(found.identity, hook), hook=hook)
    if folder := _folder(str(bundled.SAES.get(name, name))):
        return _describe(name, folder, _folder_identity(folder), _read_sae_config(folder))
    if name.startswith(bundled.PREFIX):
        raise UserError(f"sae: no bundled SAE {name!r}. {suggestion(name, bundled.SAES)}")
    if not re.fullmatch(r"[^:]+:[^/].*", name):
        raise UserError(
            f"sae: {name} is neither a folder nor of the form release:id. A folder of a "
            "repository on Hugging Face is written owner/repository:folder."
        )
    return _find_released_sae(name)


def _hub_name(alias: str) -> str:
    from transformer_lens.supported_models import get_official_model_name  # slow to import

    try:
        return str(get_official_model_name(alias))
    except ValueError:
        return alias


def _folder(name: str) -> str | None:
    """A URL, or the absolute path of a folder that exists."""
    if "://" in name:
        return Folder(name).url()
    return str(path.resolve()) if (path := Path(name).expanduser()).is_dir() else None


def _read_sae_config(folder: str) -> dict[str, Any]:
    for file in sorted({"cfg.json", "sae_weights.safetensors"} - checkpoint_files(folder).keys()):
        inner = sorted(path.parent for path in Path(folder).glob("*/cfg.json"))
        hint = f" Did you mean {inner[0]}?" if inner else ""
        raise UserError(f"sae: {folder} is no SAELens folder: it has no {file}.{hint}")
    try:
        return dict(json.loads(Folder(folder).read("cfg.json")))
    except ValueError as error:
        raise UserError(f"{folder}/cfg.json: {first_line(error)}.") from None


def _find_released_sae(name: str) -> SaeRef:
    from sae_lens.loading import pretrained_saes_directory as directory  # slow to import
    from sae_lens.loading.pretrained_sae_loaders import load_sae_config_from_huggingface

    release, _, sae_id = name.partition(":")
    releases = directory.get_pretrained_saes_directory()
    listed = releases.get(release)
    if not listed and "/" not in release:
        raise UserError(f"sae: SAELens has no release {release!r}. {suggestion(release, releases)}")
    if listed and sae_id not in listed.saes_map:
        hint = suggestion(sae_id, listed.saes_map)
        raise UserError(f"sae: {release} has no SAE {sae_id!r}. {hint}")
    repository, path = directory.get_repo_id_and_folder_name(release, sae_id)
    try:
        config = load_sae_config_from_huggingface(release, sae_id)
        cached = try_to_load_from_cache(repository, f"{path}/cfg.json")
        if isinstance(cached, str):
            commit = cached.split("snapshots/")[-1].split("/")[0]
        else:
            commit = str(HfApi().repo_info(repository, repo_type=listed and listed.repo_type).sha)
    except (OSError, HfHubHTTPError, HFValidationError) as error:
        raise UserError(f"sae: {name} cannot be fetched: {first_line(error)}.") from None
    if listed:
        config = {"model_name": listed.model, "l0": listed.expected_l0[sae_id]} | config
    return _describe(name, None, fingerprint(name, commit), config)


def _describe(name: str, folder: str | None, identity: str, config: dict[str, Any]) -> SaeRef:
    # Before SAELens 6, the metadata stood at the top level.
    facts = config | {key: value for key, value in config.get("metadata", {}).items() if value}
    l0 = facts.get("l0") or 0
    model, context = facts.get("model_name"), facts.get("context_size")
    if model and facts.get("model_revision"):  # an SAE for one checkpoint of a model
        model = f"{model}@{facts['model_revision']}"
    return SaeRef(
        name, folder, identity, model, context, l0 if l0 > 0 else None, facts.get("d_sae")
    )


def _folder_identity(url: str) -> str:
    """Small files count by their content, large ones by their size and their tag or time."""
    folder, files = Folder(url), []
    for name, info in checkpoint_files(url).items():
        if info.get("islink"):  # as in Hugging Face's cache
            info = folder.fs.info(Path(url, name).resolve())
        state = version_of(info)
        if info["size"] <= _HASHED_BYTES and folder.is_local:
            state = xxhash.xxh3_64_hexdigest(folder.read(name))
        files.append((name, info["size"], state))
    return fingerprint(files)
