"""The settings for hardware and engines, which every command shares."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from chiscope.configs.section import Section

Precision = Literal["float32", "bfloat16", "float16", "float8"]
Engine = Literal["auto", "vllm", "transformers"]


class Cluster(Section):
    """How the work is spread. None of it changes a result."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes GPUs if the cluster has any or can start some."""
    max_replicas: PositiveInt | None = None
    """The most copies of a model that run at once. By default, one to a GPU or CPU machine."""
    accelerator_type: str | None = None
    """The kind of GPU, as Ray names it, such as `H100`."""
    tensor_parallel: PositiveInt = 1
    """The GPUs of one machine over which vLLM spreads a generator."""
    model_shards: PositiveInt | None = None
    """Actors over which a capture replica spreads the model's blocks. By default, as must be."""
    sae_shards: PositiveInt | None = None
    """Actors over which a capture replica spreads each SAE's latents. By default, as must be."""
    gpus_per_actor: Annotated[float, Field(gt=0, le=1)] = 1
    """The share of a GPU that one capture actor takes."""
    shard_documents: PositiveInt | None = None
    """Documents per shard, the most work that a crash loses. By default, set by the device."""
