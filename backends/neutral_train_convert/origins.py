"""Where in a live block each node was made. It shapes and names the code, and changes no result."""

from dataclasses import dataclass, field
from typing import NamedTuple

Path = tuple[str, ...]  # The names of the children that lead to a block.
Output = tuple[str, int]  # A node's name, and which of its outputs.


class Call(NamedTuple):
    path: Path
    number: int = 0  # How often the block had been called before.


ROOT = Call(())


class Origin(NamedTuple):
    calls: tuple[Call, ...]  # Those under way, from the root inwards.
    order: int
    line: int  # In the block's own code.


@dataclass
class Origins:
    nodes: dict[str, Origin] = field(default_factory=dict)  # By their names in the graphs.
    kinds: dict[Path, str] = field(default_factory=dict)  # The blocks' classes.
    graphs: set[Path] = field(default_factory=set)  # The SymbolBlocks, which have no code.
    # What each call's code named a node's output, as "x" or "features[2]".
    variables: dict[Call, dict[Output, str]] = field(default_factory=dict)
    # What each call returned, by whether it was in training.
    returned: dict[tuple[Call, bool], list[Output]] = field(default_factory=dict)
