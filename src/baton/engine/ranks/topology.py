"""Where a rank stands among its worker's hosts. Imports nothing heavy."""

from collections.abc import Mapping
from dataclasses import dataclass

from baton.core.errors import StartupError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class RankTopology:
    rank: int
    ranks: int
    local_rank: int  # among those on this host
    local_ranks: int

    @property
    def on_one_host(self) -> bool:
        return self.local_ranks == self.ranks

    @property
    def beside_leader(self) -> bool:
        return self.rank == self.local_rank


def topology_from_torchrun(environment: Mapping[str, str]) -> RankTopology | None:
    """Or from any launcher that sets its variables."""
    if not environment.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR"}:
        return None
    defaults = {"RANK": "", "WORLD_SIZE": "", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    given = {name: environment.get(name, default) for name, default in defaults.items()}
    if all(text.isdecimal() for text in given.values()):
        place = RankTopology(*map(int, given.values()))
        if place.local_rank <= place.rank < place.ranks and place.local_rank < place.local_ranks <= place.ranks:
            return place
    raise StartupError(f"no rank can have {', '.join(map('='.join, given.items()))}; start it with torchrun")
