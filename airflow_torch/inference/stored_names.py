"""The name under which a file holds each of a model's weights, which transformers and PEFT change."""

import re
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

from airflow_torch.inference.adapters import original_name, unadapted_name
from airflow_torch.inference.wrapping import uncompiled_name

# As the first BERT models call them.
_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


def stored_names(module: nn.Module, stored: Collection[str], *, is_foreign: bool) -> dict[str, str]:
    """For each key of the module's state that is stored. In a foreign file, transformers' renames apply."""
    own = module.state_dict(keep_vars=True)
    plain = {name: unadapted_name(uncompiled_name(name)) for name in own}
    bases = {
        uncompiled_name(path): prefix
        for path, inner in module.named_modules()
        if (prefix := getattr(inner, "base_model_prefix", None))
    }
    renamed: dict[str, str | None] = {}
    for path, model in _transformers_models(module) if is_foreign else ():
        renamed |= _renamed(model, path, {*plain.values()}, stored)
    keys = {}
    for name in own:
        if plain[name] in renamed:
            key = renamed[plain[name]]
        else:
            forms = (*_forms(uncompiled_name(name), bases), *_forms(plain[name], bases))
            key = next((one for one in forms if one in stored), None)
        if key:
            keys[name] = key
    # By the tensor, since the original may be stored only under a name that it is tied to.
    by_tensor = {id(own[name]): key for name, key in keys.items()}
    for name in own:
        original = original_name(name)
        if original != name and name not in keys and (key := by_tensor.get(id(own.get(original)))):
            keys[name] = key
    return keys


def _forms(name: str, bases: Mapping[str, str]) -> list[str]:
    """`bases` has the path of each Hugging Face model in ours, and the prefix of its base under a head."""
    names = [name]
    for path, prefix in bases.items():
        if not path or name.startswith(f"{path}."):
            names += _prefixed(name.removeprefix(f"{path}."), prefix)
    return names + [one.replace(new, old) for one in names for new, old in _OLD_NAMES.items()]


def _prefixed(name: str, prefix: str) -> list[str]:
    return [name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}"]


def _transformers_models(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost ones, each with what stands before its names."""
    if not (library := sys.modules.get("transformers.modeling_utils")):
        return
    if isinstance(module, library.PreTrainedModel):
        yield uncompiled_name(path), module
    else:
        for name, child in module.named_children():
            yield from _transformers_models(child, f"{path}{name}.")


def _renamed(model: Any, path: str, own: set[str], stored: Collection[str]) -> dict[str, str | None]:
    """What `from_pretrained` would load into each of our names; None where it would convert the values."""
    try:
        from transformers import WeightConverter
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # before version 5, which began to rename
        return {}
    rules = sorted(get_model_conversion_mapping(model), key=lambda rule: isinstance(rule, WeightConverter))
    found: dict[str, str | None] = {}
    # In the library's order, since some rules remember the keys before.
    for key in sorted(stored, key=lambda key: re.sub(r"\d+", lambda digits: digits[0].zfill(9), key)):
        name, is_converted = key, False
        for rule in rules:
            name, pattern = rule.rename_source_key(name)
            if is_converted := bool(pattern) and isinstance(rule, WeightConverter):
                break
        places = (path + one for one in _prefixed(name, model.base_model_prefix))
        if (name != key or is_converted) and (place := next((one for one in places if one in own), None)):
            found[place] = None if is_converted else key
    return found
