"""Chooses how a model is divided, and has mlx-lm divide it."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from mlxserve.engine.distributed.hosts import Hosts, read_hosts
from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.model_config import text_setting
from mlxserve.models import text
from mlxserve.models.arrays import bytes_in
from mlxserve.protocol.errors import Fault, ServeError, describe
from mlxserve.settings.declared import Settings

Mode = Literal["tensor", "pipeline"]


@dataclass(frozen=True)
class Split:
    """How a model is sharded."""

    hosts: Hosts
    mode: Mode
    # Rank 0's part of the weights, and of the cache. No rank has more.
    weight_share: float
    cache_share: float


class _StandIn(NamedTuple):
    """Stands in for MLX's group, before there is one. Dividing weights asks it nothing else."""

    count: int  # type: ignore[assignment]

    def size(self) -> int:
        return self.count

    def rank(self) -> int:
        return 0


def divide(module: Any, mode: Mode, group: Any) -> None:
    if mode == "tensor":
        module.shard(group)
    else:
        module.model.pipeline(group)


def plan(checkpoint: Checkpoint, settings: Settings) -> Split:
    """Choose a mode by trying each on lazy weights, before anything is started or evicted."""
    hosts = read_hosts(settings.hostfile or "")
    size = len(hosts.hosts)
    reasons = []
    modes: list[Mode] = ["tensor", "pipeline"]
    for mode in (mode for mode in modes if settings.sharding in ("auto", mode)):
        try:
            if not checkpoint.is_in_mlx_lm:
                raise ValueError("mlx-lm does not have its family")
            module = text.build(checkpoint, settings.trust_remote_code)
            whole = bytes_in(module.parameters())
            if mode == "tensor":
                cache_share = _by_heads(module, checkpoint, size)
            else:
                cache_share = _by_layers(module, checkpoint, size)
            divide(module, mode, _StandIn(size))
            return Split(hosts, mode, bytes_in(module.parameters()) / whole, cache_share)
        except ServeError:
            raise
        except Exception as error:
            reasons.append(f"for {mode} sharding, {describe(error, 200).partition(': ')[2]}")
    message = f"{checkpoint.folder} cannot be split {size} ways: {'; '.join(reasons)}"
    raise ServeError(message, Fault.UNSUPPORTED, "model")


def _by_heads(module: Any, checkpoint: Checkpoint, size: int) -> float:
    """A rank's share of the KV cache, if the heads divide evenly.

    mlx-lm would silently round their counts down, and the model's output would be wrong.
    """
    config = checkpoint.config
    if not hasattr(module, "shard"):
        raise ValueError(f"mlx-lm has none for {config['model_type']}")
    # Latent attention keeps one small cache for all heads, which each rank has whole.
    latent = text_setting(config, "kv_lora_rank")
    kv_heads = text_setting(config, "num_key_value_heads") or size
    repeats_keys = config["model_type"].startswith("qwen3_5") and size % kv_heads == 0
    counted = ["num_attention_heads", "linear_num_key_heads", "linear_num_value_heads"]
    if not latent and not repeats_keys:
        counted.append("num_key_value_heads")
    for key in counted:
        count = text_setting(config, key)
        if count and count % size:
            raise ValueError(f"its `{key}` of {count} is no multiple of {size}")
    if latent:
        return 1
    return 1 / min(size, kv_heads)


def _by_layers(module: Any, checkpoint: Checkpoint, size: int) -> float:
    """The largest share of the KV cache that a stage of the pipeline has."""
    if not hasattr(getattr(module, "model", None), "pipeline"):
        raise ValueError(f"mlx-lm has none for {checkpoint.config['model_type']}")
    layers = len(module.layers)
    if layers < size:
        raise ValueError(f"it has only {layers} layers")
    return math.ceil(layers / size) / layers
