"""Every live storage, with its holder.

A walk from the variables finds nearly all of them. Weak references tell which of the others still
live, and the heap is searched only for what is new and has no name.
"""

from __future__ import annotations

import collections
import functools
import itertools
import sys

from nbmem.introspect.objects import package_of
from nbmem.records.evidence.memory import Origin
from nbmem.scope import Hidden, Scope
from nbmem.tensors.census import bulk, merging, orphans, scan, touched
from nbmem.tensors.census import large_containers as large
from nbmem.tensors.census.carry_over import CarryOver
from nbmem.tensors.census.estimates.buffers import BufferReader
from nbmem.tensors.census.estimates.roots import estimate, roots_of
from nbmem.tensors.census.estimates.sizes import Sizes
from nbmem.tensors.census.graphs import GraphShape
from nbmem.tensors.census.kinds import Kinds
from nbmem.tensors.census.result import RELEASED, THOROUGH, UNKNOWN, USUAL, Census, Effort
from nbmem.tensors.census.storages import SMALL_ARRAY, Spans, Storage, drop_overlaps, total
from nbmem.tensors.census.unaccounted import SUSPECT_BYTES, Unaccounted
from nbmem.tensors.census.walk import Walk
from nbmem.torch_private.tensors import native, undisturbed
from nbmem.units import MIB

__all__ = ["RELEASED", "THOROUGH", "UNKNOWN", "USUAL", "Census", "Effort", "sizes_beside", "take"]

_BYTES_A_TENSOR = 200  # following each allocation takes this much for each live tensor
_SAMPLE = 2048  # objects on each level of a long container


def take(scope: Scope, effort: Effort = USUAL) -> Census:
    """Count now. A thorough census trusts none of the names that earlier ones settled."""
    earlier: Census = scope.earlier.latest or Census()
    with undisturbed():
        named = scope.variables(), scope.hidden()
        counted = _Count(scope, *named, earlier, effort, reuse=True).run()
        counted = counted or _Count(scope, *named, earlier, effort, reuse=False).run() or earlier
        roots = roots_of(*named)
        del named
        # Only now, since an estimate reads reference counts, which a walk and those tables raise.
        counted.objects = estimate(
            roots,
            earlier.objects,
            None if effort is THOROUGH else scope.names_since(earlier.moment),
            sizes_beside(counted),
            budget=_SAMPLE,
            seconds=effort.walk_seconds,
        )
    scope.earlier.latest = counted
    return counted


def sizes_beside(census: Census) -> Sizes:
    """For the objects that are left once the census's arrays are set aside."""
    pooled = {pool.storage.path.root for reading in census.large.readings.values() for pool in reading.pools}
    return Sizes(Kinds(native()), BufferReader(functools.partial(_has_array, census)), pooled)


def _has_array(census: Census, address: int) -> bool:
    return -address in census.arrays or address in census.large.pooled


class _Count:
    def __init__(
        self,
        scope: Scope,
        variables: dict[str, object],
        hidden: list[Hidden],
        earlier: Census,
        effort: Effort,
        *,
        reuse: bool,
    ) -> None:
        """With `reuse`, large containers that seem untouched are not read again."""
        self._earlier, self._effort = earlier, effort
        self._variables, self._hidden = variables, hidden
        self._census = Census(
            loops=dict(earlier.loops), users_cycles=set(earlier.users_cycles), moment=scope.moment()
        )
        self._known_large = None if effort is THOROUGH else {*earlier.large.readings, *earlier.changeable}
        self._walk = Walk(bulk=earlier.bulk, large=self._known_large)
        self._elsewhere: Walk | None = None
        self._walks = [self._walk]
        self._unaccounted = Unaccounted(self._census, earlier)
        self._found: set[int] = set()  # ids of the tensors that only the scan found
        self._array_holders: dict[int, set[int]] = {}  # ids, by the address of an array that no walk found
        names = scope.names_since(earlier.moment) if reuse and earlier.large.readings else None
        # Not a method: a cycle through this object would keep the user's variables alive.
        search = functools.partial(
            touched.touched_since, names, earlier.variables, self._variables, self._hidden, self._walk.kinds
        )
        self._large = large.LargeContainers(earlier.large, earlier.changeable, earlier.bulk, search)

    def run(self) -> Census | None:
        """None if a container that was not read again may have changed after all."""
        census, walk = self._census, self._walk
        for name, value in self._variables.items():
            census.variables[name] = id(value)
            walk.add(name, value)
        self._large.complete(walk)
        census.bulk, census.in_bulk = walk.hand_over_bulk(), walk.tally.in_bulk
        self._adopt(walk)
        self._walk_elsewhere()
        borrowed = bulk.borrowed_storages(census.bulk, census.singles, census.in_bulk)
        census.large, census.changeable = self._large.contents(), self._large.changeable
        if not merging.add_large(census, reused=self._large.reused):
            return None
        self._scan()
        carry_over = CarryOver(census, self._earlier, self._effort, self._unaccounted)
        carry_over.tensors()
        self._array_holders = carry_over.arrays(walk.seen.keys())
        if self._large.reused and self._unaccounted.gain() > SUSPECT_BYTES + _BYTES_A_TENSOR * len(
            census.in_bulk
        ):
            return None
        self._look_closer()
        self._search_heap()
        census.unaccounted = self._unaccounted.now()
        own = Spans(storage for storage in borrowed if census.in_bulk.get(id(storage.ref)) is storage)
        drop_overlaps(census.singles, census.arrays, (own, census.large.borrowed))
        census.graphs, census.hooks = walk.shapes, walk.opener.hooks
        census.sharers = set().union(*(each.tally.sharers for each in self._walks))
        self._note_gaps([shape for each in self._walks for shape in each.shapes.values()])
        return census

    def _another_walk(self, known_large: set[int] | None = None) -> Walk:
        self._walks.append(Walk(self._walk.kinds, skip=self._walk.seen, large=known_large))
        return self._walks[-1]

    def _note_gaps(self, shapes: list[GraphShape]) -> None:
        census = self._census
        census.incomplete = set().union(*(shape.incomplete_on for shape in shapes))
        if not all(shape.complete for shape in shapes):
            census.remarks.append("An autograd graph was too long to follow to its end.")
        if any(shape.hiding for shape in shapes):
            census.remarks.append(
                "Some tensors that are saved for backward may not be counted: this torch does not show "
                "what an in-place operation on a view, a hook or C++ code saved."
            )

    def _adopt(self, walk: Walk, *, over: tuple[Origin, ...] = (), settle: bool = False) -> None:
        """Take a walk's storages where they are new, or so far have one of the origins `over`."""
        census = self._census
        for ours, theirs in ((census.singles, walk.tally.tensors), (census.arrays, walk.tally.arrays)):
            if walk is self._walk and not settle:
                ours.update(theirs)
                continue
            for key, storage in theirs.items():
                if settle and self._is_not_worth_keeping(storage):
                    continue
                present = ours.get(key) or census.in_bulk.get(key)
                if present is None or (present is not storage and present.path.origin in over):
                    ours[key], storage.settled = storage, settle
                elif present is not storage:
                    present.visible += storage.visible

    def _is_not_worth_keeping(self, storage: Storage) -> bool:
        """A small array that only a slow search finds, and that the next census would take to have gone."""
        small = storage.array and storage.ref is None and storage.bytes < SMALL_ARRAY
        return small and self._effort is not THOROUGH

    def _walk_elsewhere(self) -> None:
        """The libraries' globals that are known to hold tensors, then the notebook's machinery."""
        roots: list[tuple[str, object, Origin]] = [
            (name, value, "library") for name, value in self._earlier.library_globals().items()
        ]
        roots += [(held.name, held.value, held.kind) for held in self._hidden]
        self._census.hidden = {name for name, _, _ in roots}
        roots = [root for root in roots if id(root[1]) not in self._walk.seen]
        if not roots:
            return
        walk = self._elsewhere = self._another_walk(self._known_large)
        for root in roots:
            walk.add(*root)
            self._large.complete(walk)
        self._adopt(walk)
        self._census.library_roots = set(self._earlier.library_roots)

    def _scan(self) -> None:
        reader, earlier = self._walk.native, self._earlier
        if reader is None:
            return
        walks = [self._walk, self._elsewhere] if self._elsewhere else [self._walk]
        contents, seen = self._census.large, walks[-1].seen
        known = collections.Counter(map(id, map(type, itertools.chain(*(walk.tensors for walk in walks)))))
        known[id(reader.tensor)] += sum(walk.bulk_size for walk in walks)
        known.update(contents.types)
        known.subtract(map(contents.tensors.__getitem__, contents.tensors.keys() & seen.keys()))
        self._census.surplus = scan.surplus(reader, known)
        # One unknown tensor in place of another leaves the surplus as it was.
        # An MKL-DNN tensor has no storage to refer to, so only finding it again shows that it lives.
        replaced = any(
            storage.settled and not storage.alive if storage.ref else key not in self._census.singles
            for key, storage in earlier.singles.items()
        )
        # A new error drops what the last one held, which can cancel out the tensors that it leaves.
        self._census.last_error = id(vars(sys).get("last_value"))
        replaced |= self._census.last_error != earlier.last_error
        doubted = replaced or earlier.unnamed_graphs_incomplete or self._effort is THOROUGH
        trusted = {} if doubted else earlier.surplus
        if found := scan.scan(reader, self._census.surplus, trusted):
            self._take_in(
                [each for each in found if id(each) not in seen and id(each) not in contents.tensors]
            )

    def _take_in(self, unknown: list[object]) -> None:
        self._found.update(map(id, unknown))
        if unknown:
            walk = self._another_walk()
            for tensor in unknown:
                walk.add(UNKNOWN, tensor, "unknown")
            for key, storage in walk.run().tally.tensors.items():
                if key not in self._census.in_bulk:
                    self._census.singles.setdefault(key, storage)
            self._census.empty |= walk.tally.empty
            self._census.unnamed_graphs_incomplete = any(
                shape.incomplete_on for shape in walk.shapes.values()
            )

    def _look_closer(self) -> None:
        """Open what the walk put off, if something new seems to be held by no variable."""
        walks = [self._walk, self._elsewhere] if self._elsewhere else [self._walk]
        if all(walk.complete for walk in walks) and not self._census.large.readings:
            return
        earlier = self._earlier.tensors_apart_from(self._census) | self._earlier.arrays
        loose = [
            storage
            for key, storage in (self._census.singles | self._census.arrays).items()
            if storage.path.origin != "variable" and not storage.settled
            if key not in earlier or earlier[key].path.origin != storage.path.origin
        ]
        if self._effort is THOROUGH or total(loose) >= MIB // 16:
            unknown = total(storage for storage in loose if storage.path.origin == "unknown")
            self._large.put_off(also_complete=self._large.reused and unknown >= MIB // 16)
            if self._elsewhere is not None and not self._elsewhere.complete:
                self._adopt(self._elsewhere.finish(self._effort.walk_seconds), over=("unknown",), settle=True)
            self._walk.finish(self._effort.walk_seconds)
            self._adopt(self._walk, over=("unknown", "library", *RELEASED), settle=True)

    def _search_heap(self) -> None:
        census, reader = self._census, self._walk.native
        nameless = self._nameless()
        census.given_up = min(self._earlier.given_up, total(nameless))
        excused = 0 if self._effort is THOROUGH else census.given_up
        if total(nameless) - excused >= self._effort.heap_bytes:
            if reader is not None and not self._found:
                self._found = set(map(id, scan.scan(reader, census.surplus, {})))
            explored = {*self._walk.seen, *self._walk.unopened, *census.large.tensors}
            holders = (self._array_holders.get(storage.address, ()) for storage in nameless)
            targets = self._found.union(*holders) - explored
            owners = orphans.find_owners(targets, explored, self._effort.heap_seconds)
            self._name_owners(owners)
            census.given_up = total(self._nameless())
            if census.given_up and not owners.complete:
                census.remarks.append("The search for some tensors' holders was cut short.")
        for storage in nameless:
            storage.settled = True

    def _nameless(self) -> list[Storage]:
        storages = self._census.singles | self._census.arrays
        return [storage for storage in storages.values() if storage.path.origin == "unknown"]

    def _name_owners(self, owners: orphans.Owners) -> None:
        census, walk = self._census, self._another_walk()
        earlier = self._earlier
        for name, value in owners.globals.items():
            walk.add(name, value, "library")
        walk.finish(self._effort.walk_seconds)
        for name, value in owners.garbage:
            count = len(walk.tally.tensors) + len(walk.tally.arrays)
            walk.add(name, value, "cycle")
            walk.finish(self._effort.walk_seconds)
            if len(walk.tally.tensors) + len(walk.tally.arrays) > count and name not in census.loops:
                census.loops[name] = orphans.loop_of(value)
                if package_of(type(value)) == "__main__":
                    census.users_cycles.add(name)
        for key, storage in (walk.tally.tensors | walk.tally.arrays).items():
            was = earlier.singles.get(key) or earlier.in_bulk.get(key) or earlier.arrays.get(key)
            if storage.path.origin == "cycle" and was is not None and was.path.origin == "variable":
                census.users_cycles.add(storage.path.root)
        self._adopt(walk, over=("unknown",), settle=True)
        census.library_roots |= {
            b.path.root
            for b in (walk.tally.tensors | walk.tally.arrays).values()
            if b.path.origin == "library"
        }
