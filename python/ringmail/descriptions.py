"""What a session tells about itself."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as the model declares it."""

    name: str
    type: str
    """Such as `tensor(float)`."""
    shape: list[int | str | None]
    """A free dimension is given by its name, if it has one."""


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    domain: str
    version: int
    description: str
    graph_name: str
    graph_description: str
    custom_metadata_map: dict[str, str]


class Plan(NamedTuple):
    ops_by_device: dict[str, int]
    notes: list[str]
    """Choices that may surprise, such as why runs cannot be batched."""


class Stats(NamedTuple):
    """How a session's runs have ended so far."""

    succeeded: int
    failed: int
    rejected: int
    timed_out: int
    cancelled: int
