"""The replicated block store behind `rrfs://`.

- `catalog`, `log`, `recovery`: the tree of files, its log, and whether a copy of it is current.
- `blocks`, `disk`: what one store keeps in its folder. `locks`, `claims`: who may use it.
- `placement`: which store holds which block, and what to copy next.
- `service`: what a client asks of the catalog. With no cluster, `standalone` answers in the
  client's own process. On one, `namenode` does, with `roster`, `members` and `leases`, run by
  `actors`. `handover` asks it about nodes that are leaving.
- `connection`, `reader`, `writer`: the client.
- `filesystem`, `fsspec`, `store`, `commands`: the client for Arrow, fsspec, jobs and `rr.fs`.
- `copying`, `staging`, `notes`: how `put` and `get` copy, and leave no partial copy behind.
"""
