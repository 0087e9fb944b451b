"""Cuts a bundle's index down to the pieces that each of many readers needs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from cluster.checkpoint.formats.bundle import slices
from cluster.checkpoint.formats.bundle.entries import Listing
from cluster.checkpoint.formats.bundle.reader import Entries, Index

Needs: TypeAlias = Mapping[int, Sequence[int]]  # by reader, positions among a tensor's pieces


def excerpts(index: Index, needs: Mapping[str, Needs], readers: range) -> dict[int, Entries]:
    """Each is the index of a bundle that holds only those pieces. Their entries are not parsed."""
    cut: dict[int, Entries] = {reader: {b"": index.header} for reader in readers}
    shortened: dict[Listing, dict[tuple[int, ...], bytes]] = defaultdict(dict)
    for name, by_reader in needs.items():
        key = slices.encode_name(name)
        stem, entry = slices.piece_stem(key), index.entries[key]
        listing = index.sliced_listing(key)
        for reader, positions in by_reader.items():
            if (entries := cut.get(reader)) is None:
                continue
            if listing is None:
                entries[key] = entry
                continue
            known, chosen = shortened[listing], tuple(positions)
            entries[key] = known.get(chosen) or known.setdefault(chosen, listing.only(chosen))
            for piece in (stem + listing.suffixes[position] for position in positions):
                if piece in index.entries:  # else its reader finds the damage
                    entries[piece] = index.entries[piece]
    return cut
