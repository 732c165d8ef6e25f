"""A folder of shards that is edited between two runs, and what those must have seen."""

from pathlib import Path

from tests.support.shards import write_shard

TOKENS = {"a": range(1, 50), "b": range(50, 99), "c": range(99, 148)}


class Folder:
    """Shards a and b of 12 rows of 4, in which no token occurs twice. `edit` removes a and adds c."""

    def __init__(self, path):
        self.path = str(path)
        for name in "ab":
            write_shard(f"{path}/{name}", [TOKENS[name]], "npy")

    def edit(self):
        Path(self.path, "a.npy").unlink()
        write_shard(f"{self.path}/c", [TOKENS["c"]], "llmc", "uint16")

    def check(self, before, after):
        """For 16 rows before the edit, and the 16 that it leaves: the rest of b, and all of c."""
        counts = [[sum(token in own for token in seen) for own in TOKENS.values()] for seen in (before, after)]
        assert counts == [[32, 32, 0], [0, 16, 48]]
        assert len({*before, *after}) == 128
