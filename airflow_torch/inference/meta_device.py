"""Gives memory and first values to a model that was built on the meta device, sharded since or not.

The model's own methods run on whole, plain tensors, as they were written to. On shards, indexing a row or
an orthogonal matrix would come out wrong. Only the few weights that they used last are whole at one time.
"""

import inspect
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode

from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.adapters import has_adapters, initialize_adapters
from airflow_torch.inference.constructors import untraced_writes
from airflow_torch.inference.tensor_rows import (
    as_bytes,
    is_sharded,
    own_part,
    pieces,
    put_rows,
    whole_rows,
)
from airflow_torch.rank.torch_internals import tensor_version, tree_leaves

log = logging.getLogger(__name__)

WHOLE_BYTES = 16 << 20  # of the weights that are whole at one time, unless one call needs more
_UNSET_BYTE = 0xA5  # marks what nothing has filled, in a dtype that has no NaN
_RANDOM_FILLS = ("normal_", "uniform_", "kaiming_uniform_")


class _Slot(NamedTuple):
    """A module's parameter or buffer. A tied one is in several slots."""

    name: str
    module: nn.Module
    attribute: str
    tensor: torch.Tensor


def tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return {slot.name: slot.tensor for slot in _slots(model)}


def is_on_meta(model: nn.Module) -> bool:
    """Whether any part of it is."""
    return any(tensor.is_meta for tensor in tensors_of(model).values())


def count_changes(model: nn.Module) -> dict[str, int]:
    """How often each parameter has been changed in place, which the meta device counts too."""
    return {name: tensor_version(parameter) for name, parameter in model.named_parameters()}


def allocate(model: nn.Module, device: torch.device, parameter_device: torch.device) -> list[torch.Tensor]:
    """Returns the tensors that have no values yet. The parameters stay the same objects, and ties hold."""
    slots = _slots(model)
    values = {slot.name: slot.tensor.detach() for slot in slots if not slot.tensor.is_meta}
    attributes = [dict(vars(slot.tensor)) for slot in slots]
    did_swap = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.to_empty(device=parameter_device)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(did_swap)
    made: dict[int, torch.Tensor] = {}
    for slot, own in zip(slots, attributes, strict=True):
        tensor = getattr(slot.module, slot.attribute)
        if not isinstance(tensor, nn.Parameter):
            setattr(
                slot.module, slot.attribute, tensor := made.setdefault(id(slot.tensor), tensor.to(device))
            )
        vars(tensor).update(own | vars(tensor))
        if slot.name in values:
            own_part(tensor).copy_(own_part(values[slot.name]))
    return [tensor for name, tensor in tensors_of(model).items() if name not in values]


@torch.no_grad()
def initialize(
    model: nn.Module, wanted: Collection[torch.Tensor], device: torch.device, changes: Mapping[str, int]
) -> None:
    """Fill only these of its tensors. If it is sharded, all ranks must call, and rank 0's values win.

    :param changes: from `count_changes`, as it was built
    """
    slots, wanted_ids = _slots(model), set(map(id, wanted))
    methods = list(_initializers(model, wanted_ids))
    untraced = _check_constructors(model, wanted_ids)
    stand_ins = _StandIns([slot.tensor for slot in slots], wanted_ids, device)
    try:
        for slot in slots:
            setattr(slot.module, slot.attribute, stand_ins.of(slot.tensor))
        with stand_ins:
            for method in methods:
                method()
        repeated = count_changes(model)
        for slot in slots:
            stand_ins.settle(slot.tensor, getattr(slot.module, slot.attribute))
    finally:
        for slot in slots:
            setattr(slot.module, slot.attribute, slot.tensor)
    unset = [slot.name for slot in slots if id(slot.tensor) in stand_ins.unset]
    if names := [*unset, *_meta_attributes(model)]:
        raise ConfigurationError(
            f"The model was built on the meta device, and nothing fills {describe_names(names)}. Give the "
            "module that holds each a reset_parameters() that does, or make it with device='cpu'."
        )
    names = [slot.name for slot in slots if id(slot.tensor) in wanted_ids]
    missed = [name for name in names if name in untraced or changes.get(name, 0) > repeated.get(name, 0)]
    if missed and not (dist.is_initialized() and dist.get_rank()):
        log.warning(
            "The model's constructor seems to initialize %s itself, which has no effect on the meta device. "
            "Move that code into a method init_weights().",
            describe_names(missed),
        )


def describe_names(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + more


def _slots(model: nn.Module) -> list[_Slot]:
    return [
        _Slot(f"{path}.{attribute}".lstrip("."), module, attribute, tensor)
        for path, module in model.named_modules()
        for named in (module.named_parameters, module.named_buffers)
        for attribute, tensor in named(recurse=False, remove_duplicate=False)
    ]


def _meta_attributes(model: nn.Module) -> Iterator[str]:
    """Tensors that are neither parameters nor buffers. torch skips some operations with them in silence."""
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in tree_leaves(value)):
                yield f"{path}.{name}".lstrip(".")


def _initializers(model: nn.Module, wanted: set[int]) -> Iterator[Callable[[], Any]]:
    """As constructors run them: each layer's defaults, then the model's own scheme; inner modules first."""
    modules: list[nn.Module] = []
    model.apply(modules.append)
    modules = [one for one in dict.fromkeys(modules) if wanted & {*map(id, tensors_of(one).values())}]
    yield from filter(None, map(_defaults, modules))
    for module in modules:
        if method := _scheme(module):
            yield method
        if hasattr(module, "peft_config"):
            yield partial(initialize_adapters, module, _names_of(module, wanted))


def _names_of(model: nn.Module, wanted: set[int]) -> set[str]:
    return {name for name, tensor in tensors_of(model).items() if id(tensor) in wanted}


def _defaults(module: nn.Module) -> Callable[[], Any] | None:
    return _method(module, "reset_parameters") or _method(module, "_reset_parameters")


def _scheme(module: nn.Module) -> Callable[[], Any] | None:
    # transformers' init_weights ties the weights again, which fails on a layer that PEFT has wrapped.
    if (method := _method(module, "initialize_weights")) and has_adapters(module):
        return method
    if method := _method(module, "init_weights") or _method(module, "_init_weights"):
        return method
    method = _method(module, "_init_weights", module)  # Hugging Face's way, outside its classes
    return method and partial(module.apply, method)


def _method(module: nn.Module, name: str, *arguments: Any) -> Callable[..., Any] | None:
    """If the module has it, and it takes these arguments. A block's `init_weights(std)` is for its parent."""
    if not hasattr(type(module), name) and name not in vars(module):  # a wrapper would pass on its child's
        return None
    try:
        signature = inspect.signature(method := getattr(module, name))
        return method if signature.bind(*arguments).arguments.keys() <= {"module", "m"} else None
    except TypeError:
        return None


def _check_constructors(model: nn.Module, wanted: set[int]) -> set[str]:
    """Refuse what they initialize unseen. Under an `init_weights`, which may repeat it, return the names."""
    writes: dict[type, list[tuple[str, str]]] = {}
    covered: set[nn.Module] = set()
    doubtful: set[str] = set()
    for path, module in model.named_modules():
        if _method(module, "init_weights"):
            covered.update(module.modules())
        if (kind := type(module)) not in writes:
            scheme = _scheme(module)
            rerun = [_defaults(module), scheme.args[0] if isinstance(scheme, partial) else scheme]
            writes[kind] = untraced_writes(kind, filter(None, rerun))
        for ending, place in writes[kind]:
            inner = (name for name in _names_of(module, wanted) if f".{name}".endswith(ending))
            names = sorted(f"{path}.{name}".lstrip(".") for name in inner)
            if names and module not in covered:
                raise ConfigurationError(
                    f"A constructor initializes {describe_names(names)} at {place}, "
                    "which has no effect on the meta device. Move that code into a method init_weights(), "
                    "or build that part with device='cpu'."
                )
            doubtful.update(names)
    return doubtful


class _StandIns(TorchFunctionMode):
    """A whole, plain tensor for each of the model's, which has memory only while it is in use."""

    def __init__(self, tensors: list[torch.Tensor], wanted: set[int], device: torch.device) -> None:
        super().__init__()
        self.unset = set(wanted)  # like all keys here, the ids of the model's own tensors
        self._wanted = wanted
        self._own = {id(tensor): tensor for tensor in tensors}
        self._is_sharded = any(map(is_sharded, tensors))
        self._whole: dict[int, torch.Tensor] = {}
        self._given: dict[int, torch.Tensor] = {}  # on the same storage, unless the model assigns to `.data`
        self._keys: dict[torch.UntypedStorage, int] = {}
        self._in_memory: dict[int, int] = {}  # their sizes, the last used last
        self._written: set[int] = set()
        for key, own in self._own.items():
            whole = self._whole[key] = torch.empty(own.shape, dtype=own.dtype, device=device)
            is_parameter = isinstance(own, nn.Parameter)
            self._given[key] = nn.Parameter(whole.data, own.requires_grad) if is_parameter else whole.data
            self._keys[whole.untyped_storage()] = key
            whole.untyped_storage().resize_(0)

    def of(self, own: torch.Tensor) -> torch.Tensor:
        return self._given[id(own)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        keys = [key for key in map(self._key, tensors) if key is not None]
        if getattr(func, "__name__", "") in _RANDOM_FILLS and keys and self._wanted.isdisjoint(keys):
            return tensors[0]  # a weight that comes from a file
        self._bring(keys)
        return func(*args, **(kwargs or {}))

    def settle(self, own: torch.Tensor, found: torch.Tensor) -> None:
        """At the end. `found` is in the place of its stand-in, which the model may have replaced."""
        key, other = id(own), self._key(found)
        if key in self._in_memory:
            self._write(key, self._whole[key])
        if other != key and key in self._wanted and not found.is_meta:
            self._bring([] if other is None else [other])
            if found.shape != own.shape and not isinstance(own, nn.Parameter):
                own.resize_(found.shape)
            self._write(key, found.detach().to(self._whole[key]))
            if self._in_memory.pop(key, None):
                self._whole[key].untyped_storage().resize_(0)

    def _key(self, tensor: torch.Tensor) -> int | None:
        return self._keys.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None

    def _bring(self, keys: list[int]) -> None:
        absent = [key for key in dict.fromkeys(keys) if key not in self._in_memory]
        for key in keys:
            self._in_memory.pop(key, None)
            self._in_memory[key] = self._whole[key].nbytes
        while absent and sum(self._in_memory.values()) > WHOLE_BYTES:
            if (oldest := next(iter(self._in_memory))) in keys:
                break
            self._write(oldest, self._whole[oldest])
            self._whole[oldest].untyped_storage().resize_(0)
            del self._in_memory[oldest]
        for key in absent:
            whole = torch.atleast_1d(self._restore_storage(key))
            if key in self._written:
                for rows, values in whole_rows(self._own[key]):
                    whole[rows.start : rows.stop] = values
            elif whole.is_floating_point() or whole.is_complex():
                whole.fill_(torch.nan)
            else:
                as_bytes(whole).fill_(_UNSET_BYTE)

    def _restore_storage(self, key: int) -> torch.Tensor:
        self._whole[key].untyped_storage().resize_(self._whole[key].nbytes)
        return self._whole[key]

    def _write(self, key: int, whole: torch.Tensor) -> None:
        if key not in self._wanted:
            return
        whole = torch.atleast_1d(whole).contiguous()
        self.unset.discard(key)
        self._written.add(key)
        for rows in pieces(range(len(whole)), whole.shape, whole.dtype):
            values = whole[rows.start : rows.stop]
            if self._is_sharded:
                dist.broadcast(as_bytes(values), 0)
            put_rows(self._own[key], rows, values)
            if _has_unset(values):
                self.unset.add(key)


def _has_unset(values: torch.Tensor) -> bool:
    if values.is_floating_point() or values.is_complex():
        return bool(values.isnan().any())
    marked = (as_bytes(values) == _UNSET_BYTE).view(values.numel(), -1).all(1)
    # In one byte, the mark is a likely value too.
    return bool(marked.all() if values.dtype in (torch.int8, torch.uint8) else marked.any())
