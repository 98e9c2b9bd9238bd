"""What a Hugging Face or a Lightning model says of itself, so that it needs no `build`."""

import copy
import inspect
import io
import sys
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from airflow_torch.inference import builders
from airflow_torch.inference.adapters import has_adapters
from airflow_torch.inference.tensor_rows import is_sharded
from airflow_torch.prepare.encoding.fitted import Fitted
from airflow_torch.prepare.encoding.kinds.text import FittedText


@dataclass(frozen=True)
class SelfDescription:
    build: Callable[..., Any] | None = None
    build_kwargs: dict[str, Any] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)  # to lie beside the weights, by name
    provenance: dict[str, Any] = field(default_factory=dict)


def describe_model(model: nn.Module, tokenizer: Any, features: Mapping[str, Fitted]) -> SelfDescription:
    """Without a `tokenizer`, a Hugging Face model gets the one that its dataset was prepared with."""
    files = _saved_files(tokenizer) if tokenizer is not None else {}
    if _is_a(model, "transformers.modeling_utils", "PreTrainedModel") or _is_a(model, "peft", "PeftModel"):
        return _describe_pretrained(model, files or _prepared_tokenizer(features))
    if any(
        _is_a(model, package, "LightningModule") for package in ("lightning.pytorch", "pytorch_lightning")
    ):
        return _describe_lightning(model, files)
    return SelfDescription(files=files)


def _describe_pretrained(model: Any, files: dict[str, bytes]) -> SelfDescription:
    is_peft = _is_a(model, "peft", "PeftModel")
    base = model.get_base_model() if is_peft else model
    provenance = {"pretrained": base.name_or_path} if base.name_or_path else {}
    if has_adapters(model) and not (is_peft and list(model.peft_config) == ["default"]):
        return SelfDescription(files=files, provenance=provenance)
    config = copy.deepcopy(base.config)
    config.architectures, config.dtype = [_own_class(base).__name__], base.dtype
    kwargs = {"model_class": _own_class(base), "config_class": type(config), "config": config.to_dict()}
    if is_peft:
        adapter = copy.deepcopy(model.peft_config["default"])
        kwargs["adapter"] = partial(sys.modules["peft"].get_peft_model, peft_config=adapter)
        # Our weights have PEFT's names, so from_pretrained takes the adapter, and fetches its base.
        if not any(map(is_sharded, model.parameters())):
            files = files | _saved_files(model, save_embedding_layers=False)
            files.pop("README.md", None)
    else:
        files = files | _saved_files(config)
        if generation := base.can_generate() and base.generation_config:
            # Its save_pretrained refuses settings that many published models have.
            files["generation_config.json"] = generation.to_json_string().encode()
    return SelfDescription(builders.from_config, kwargs, files, provenance)


def _describe_lightning(model: Any, files: dict[str, bytes]) -> SelfDescription:
    provenance, given = {"hyperparameters": dict(model.hparams)}, dict(model.hparams_initial)
    parameters = inspect.signature(_own_class(model).__init__).parameters
    named = {
        name for name, one in parameters.items() if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
    }
    # An argument that was not recorded may have had another value than its default.
    if not named - {"self"} <= given.keys():
        return SelfDescription(files=files, provenance=provenance)
    if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        given = {name: value for name, value in given.items() if name in named}
    kwargs = {"module_class": _own_class(model), **given}
    return SelfDescription(builders.from_hyperparameters, kwargs, files, provenance)


def _is_a(model: nn.Module, module: str, name: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(module), name, ()))


def _own_class(model: nn.Module) -> Any:
    """Sharding gives a module a new class."""
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return next(kind for kind in type(model).__mro__ if not issubclass(kind, sharded))


def _saved_files(value: Any, **options: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        value.save_pretrained(folder, **options)
        files = sorted(filter(Path.is_file, Path(folder).rglob("*")))
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def _prepared_tokenizer(features: Mapping[str, Fitted]) -> dict[str, bytes]:
    texts = {one.attached.name: one.attached for one in features.values() if isinstance(one, FittedText)}
    if len(texts) != 1:
        return {}
    with zipfile.ZipFile(io.BytesIO(texts.popitem()[1].read())) as archive:
        return {name: archive.read(name) for name in archive.namelist() if ".." not in name}
