"""Which host a rank is on, among its worker's hosts. It imports nothing heavy."""

from collections.abc import Mapping
from dataclasses import dataclass

from baton.core.errors import StartupError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class RankTopology:
    rank: int
    ranks: int
    local_rank: int  # its index among the ranks on this host
    local_ranks: int

    @property
    def on_one_host(self) -> bool:
        return self.local_ranks == self.ranks

    @property
    def beside_leader(self) -> bool:
        return self.rank == self.local_rank


def topology_from_torchrun(environment: Mapping[str, str]) -> RankTopology | None:
    """Reads torchrun's variables, which other launchers may set too. Returns None if they are not set."""
    if not environment.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR"}:
        return None
    defaults = {"RANK": "", "WORLD_SIZE": "", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    given = {name: environment.get(name, default) for name, default in defaults.items()}
    if all(text.isdecimal() for text in given.values()):
        topology = RankTopology(*map(int, given.values()))
        if (
            topology.local_rank <= topology.rank < topology.ranks
            and topology.local_rank < topology.local_ranks <= topology.ranks
        ):
            return topology
    raise StartupError(f"no rank can have {', '.join(map('='.join, given.items()))}; start it with torchrun")
