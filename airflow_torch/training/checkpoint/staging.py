"""Takes this rank's part of a checkpoint out of training's way.

torch.distributed.checkpoint does the work: its planner gives each chunk that several ranks hold to one of
them, and its stager copies to host buffers that are reused and, with a GPU, pinned.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from airflow_torch.rank.status import rank_status
from airflow_torch.training.checkpoint import references
from airflow_torch.training.checkpoint.references import fits_safetensors, identity
from airflow_torch.training.checkpoint.shards import is_dtensor, local_part, without_partial_sums
from airflow_torch.training.distributed import DistributedContext

Offsets = tuple[int, ...]


class CapturedState(NamedTuple):
    """What one rank saves. The sets hold tensors by their `identity`."""

    shared: dict[str, Any]  # rank 0's counts for all
    own: dict[str, Any]
    replicated: set[Any]  # known to be the same on every rank, so that any may write them
    frozen: set[Any]


class StagedChunk(NamedTuple):
    key: str
    offsets: Offsets  # in the whole tensor
    tensor: torch.Tensor
    owner: tuple[Any, ...]  # the start of its path, as ("weights", "model")
    is_frozen: bool


class Snapshot(NamedTuple):
    """What one rank writes. It is valid until the next is staged."""

    shared: dict[str, Any] | None  # a skeleton, on rank 0
    own: dict[str, Any]
    chunks: list[StagedChunk]


class _Candidate(NamedTuple):
    """A tensor of which this rank could write its chunk."""

    tensor: torch.Tensor
    owner: tuple[Any, ...]
    is_frozen: bool


class Stager:
    def __init__(self, context: DistributedContext) -> None:
        self._context = context
        self._planned_for: list[Any] | None = None
        self._plan: dict[str, Offsets] = {}
        self._buffers: set[tuple[str, torch.Size]] = set()
        self._stager = self._new_stager()

    def stage(self, state: CapturedState) -> Snapshot:
        """Every rank must call this."""
        found: dict[str, _Candidate] = {}
        shared = self._skeleton(state, found, is_own=False)
        own = self._skeleton(state, found, is_own=True)
        self._update_plan(found)
        mine = {key: local_part(found[key].tensor).detach() for key in self._plan}
        with rank_status.slow_io():
            staged = self._stager.stage(
                {key: _compact(one) for key, one in mine.items() if fits_safetensors(one)}
            )
            staged |= {key: one.to("cpu", copy=True) for key, one in mine.items() if key not in staged}
        chunks = [
            StagedChunk(key, self._plan[key], staged[key], one.owner, one.is_frozen)
            for key, one in found.items()
            if key in self._plan
        ]
        return Snapshot(shared if self._context.rank == 0 else None, own, chunks)

    def close(self) -> None:
        self._stager.close()

    def _skeleton(self, state: CapturedState, found: dict[str, _Candidate], *, is_own: bool) -> Any:
        """A copy of one part of the state without its tensors, which are added to `found`."""
        part, rank = state.own if is_own else state.shared, self._context.rank
        stand_ins: dict[int, Any] = {}
        by_identity: dict[Any, references.Reference] = {}
        taken = set(found)
        for path, tensor in references.leaves(part):
            if not (is_dtensor(tensor) or fits_safetensors(tensor)):
                stand_ins[id(tensor)] = tensor.detach().to("cpu", copy=True)
                continue
            if (same := identity(tensor)) not in by_identity:
                key = (self._prefix(tensor) if is_own else "") + references.key_for(path)
                while key in taken:
                    key += "'"
                taken.add(key)
                whole = without_partial_sums(tensor) if is_dtensor(tensor) else tensor
                by_identity[same] = references.reference_to(key, whole)
                if is_own or rank == 0 or same in state.replicated:
                    found[key] = _Candidate(whole, path[:2], same in state.frozen)
            stand_ins[id(tensor)] = by_identity[same]
        return references.with_replaced(part, stand_ins)

    def _prefix(self, tensor: Any) -> str:
        """One key means one tensor. The meshes of a pipeline's stages hold different ones by one name."""
        if not is_dtensor(tensor):
            return f"rank-{self._context.rank}/"
        mesh = tensor.device_mesh
        return "" if mesh.size() == self._context.world_size else f"mesh-{int(mesh.mesh.min())}/"

    def _update_plan(self, found: dict[str, _Candidate]) -> None:
        form = [
            (key, tensor.shape, tensor.dtype, getattr(tensor, "placements", None), is_frozen)
            for key, (tensor, _, is_frozen) in found.items()
        ]
        if not self._context.all_reduce_max([float(form != self._planned_for)])[0]:
            return
        # Apart, so that a frozen weight stays with its rank when an optimizer's state appears.
        plan: dict[str, Offsets] = {}
        for is_frozen in (True, False):
            plan |= self._share_out(
                {key: one.tensor for key, one in found.items() if one.is_frozen == is_frozen}
            )
        buffers = {(key, found[key].tensor.shape) for key in plan}
        if self._buffers - buffers:  # it would keep those of what is now another rank's, or resized
            self._stager.close()
            self._stager = self._new_stager()
        self._plan, self._planned_for, self._buffers = plan, form, buffers

    def _share_out(self, tensors: dict[str, Any]) -> dict[str, Offsets]:
        from torch.distributed.checkpoint import DefaultSavePlanner

        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(tensors)
        held = planner.create_local_plan()
        items = [item for item in held.items if local_part(tensors[item.index.fqn]).numel()]
        items.sort(key=lambda item: -(item.tensor_storage_size() or 0))  # which evens the shares out best
        mine = self._context.share_out(
            replace(held, items=items), lambda plans: planner.create_global_plan(plans)[0]
        )
        return {item.index.fqn: tuple(item.index.offset or ()) for item in mine.items}

    def _new_stager(self) -> Any:
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

        on_gpu = self._context.device.type != "cpu"
        return DefaultStager(
            StagingOptions(
                use_pinned_memory=on_gpu,
                use_shared_memory=False,
                use_async_staging=False,  # the next step changes the weights in place
                use_non_blocking_copy=on_gpu,
            )
        )


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """The stager copies a view's whole storage."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > 2 * tensor.nbytes else tensor
