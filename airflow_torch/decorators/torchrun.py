"""`@task.torchrun`: a function of the DAG file, run on every rank."""

from __future__ import annotations

import inspect
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk.bases.decorator import DecoratedOperator, TaskDecorator, task_decorator_factory

from airflow_torch.decorators.arguments import (
    context_arguments,
    find_texts,
    mask_known_secrets,
    reduce_dataset_results,
    to_plain_values,
)
from airflow_torch.errors import ConfigurationError
from airflow_torch.operators.torchrun import TorchrunOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_torch.launch.program import PackagedProgram

_FOR_SCRIPTS = ("script", "module", "args")


def torchrun_task(
    python_callable: Callable[..., Any] | None = None, *, multiple_outputs: bool | None = None, **kwargs: Any
) -> TaskDecorator:
    """Runs the function on every rank. Use it as `@task.torchrun`.

    It takes the arguments of `TorchrunOperator`, without `script`, `module` and `args`. The task's result
    is that operator's, with `value`: what rank 0 returned.

    `value` becomes plain data: tensors are numbers and lists, NaN is None, and secrets are `***`. A global
    that differs at each parse, such as `datetime.now()`, makes a cleared task start afresh. Plain pickle
    cannot name the DAG file's classes, so save a `state_dict`.

    :param python_callable: the function; it travels by value, with the globals that it uses
    :param multiple_outputs: False pushes the result as one XCom only, and not also key by key
    """
    return task_decorator_factory(
        python_callable,
        # Airflow would go by the return annotation, which here describes only `value`.
        multiple_outputs=multiple_outputs is not False,
        decorated_operator_class=_TorchrunDecoratedOperator,
        **kwargs,
    )


class _TorchrunDecoratedOperator(DecoratedOperator, TorchrunOperator):
    custom_operator_name = "@task.torchrun"
    template_fields: Sequence[str] = (
        *DecoratedOperator.template_fields,
        *(name for name in TorchrunOperator.template_fields if name not in _FOR_SCRIPTS),
    )
    template_fields_renderers = {**DecoratedOperator.template_fields_renderers, "env": "json"}  # noqa: RUF012

    def __init__(self, **kwargs: Any) -> None:
        if given := [name for name in _FOR_SCRIPTS if name in kwargs]:
            raise ConfigurationError(
                f"@task.torchrun takes no {given[0]}: it runs the function, with the arguments of its call. "
                "For a script or a module, use TorchrunOperator."
            )
        # As None, they are not taken from the default_args of a DAG that has scripts too.
        super().__init__(script=None, module=None, args=None, **kwargs)
        self._templates |= {"op_args": self.op_args, "op_kwargs": self.op_kwargs}

    def _package_program(self, context: Context) -> PackagedProgram:
        from airflow_torch.hooks.secrets import find_argument_secrets
        from airflow_torch.launch.program import PackagedProgram, function_program, masked_settings
        from airflow_torch.packaging.call import pack_call, pack_plain_arguments

        function, code = _check_plain_function(self.python_callable), self._code_folder()
        program = function_program(self._dag_folder(), code, function.__name__, self.env, self.python)
        args, kwargs = to_plain_values(list(self.op_args)), to_plain_values(dict(self.op_kwargs))
        asked = to_plain_values(context_arguments(function, args, kwargs, context))
        call = partial(function, *args, **kwargs, **asked)
        files = pack_call(call, code)
        texts = find_texts(inspect.signature(function).bind(*args, **kwargs, **asked).arguments)
        self._mark_paths_in_use(asked)
        templates = [self._templates["op_args"], self._templates["op_kwargs"]]
        inputs = {
            "the program": program.target,
            # Of the context only params can be edited: the rest is the run's own, or the try's.
            "arguments": self._arguments_digest(args, kwargs, asked.get("params")),
            "Variables in the arguments": str(masked_settings(templates, [args, kwargs])),
        }
        fingerprint = self._fingerprint(function) or _file_digest(function)
        bundled, for_retry = (
            {f"{program.target}/{name}": content for name, content in some.items()}
            for some in ({**files, "fingerprint": fingerprint.encode()}, pack_plain_arguments(call))
        )
        code_inputs = {"function": fingerprint}
        return PackagedProgram(
            program, inputs, _imports(function), code_inputs, find_argument_secrets(texts), bundled, for_retry
        )

    def _named_arguments(self, context: Context) -> dict[str, Any]:
        signature = inspect.signature(self.python_callable)
        bound = signature.bind_partial(
            *to_plain_values(list(self.op_args)), **to_plain_values(dict(self.op_kwargs))
        )
        if "params" in signature.parameters:
            bound.arguments.setdefault("params", dict(context.get("params") or {}))
        bound.apply_defaults()
        named = dict(bound.arguments)
        return {"torchrun.program": f"{self.python_callable.__name__}()", **reduce_dataset_results(named)}

    def _arguments_digest(self, args: list[Any], kwargs: dict[str, Any], params: Any) -> str:
        from airflow_torch.launch.program import without_try_number

        args = without_try_number(self._templates["op_args"], args)
        kwargs = without_try_number(self._templates["op_kwargs"], dict(sorted(kwargs.items())))
        return (
            self._fingerprint(mask_known_secrets(reduce_dataset_results([args, kwargs, params])))
            or uuid.uuid4().hex
        )

    def _fingerprint(self, value: Any) -> str | None:
        from airflow_torch.packaging.fingerprint import FingerprintError, fingerprint_code

        try:
            # What the function imports is meant for the ranks, and may not run anywhere else.
            return fingerprint_code(value, run_imports=False)
        except FingerprintError as error:
            self.log.info("Cannot tell exactly whether a retry has the same inputs: %s.", error)
            return None

    def _run(self, context: Context) -> dict[str, Any]:
        result = super()._run(context)
        return {**result, "value": mask_known_secrets(result["value"])}


def _check_plain_function(function: Callable[..., Any]) -> Callable[..., Any]:
    lazy_kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_kind(function) for is_kind in lazy_kinds):
        raise ConfigurationError(
            f"{function.__name__}() is async or a generator, so calling it would run nothing. "
            "@task.torchrun needs a plain function."
        )
    return function


def _imports(function: Callable[..., Any]) -> list[str]:
    from airflow_torch.packaging.bytecode import inner_imports

    body = getattr(inspect.unwrap(function), "__code__", None)
    statements = [
        (module, taken) for module, taken, level in (inner_imports(body) if body else ()) if not level
    ]
    return [
        name for module, taken in statements for name in (module, *(f"{module}.{item}" for item in taken))
    ]


def _file_digest(function: Callable[..., Any]) -> str:
    from airflow_torch.storage.hashing import file_checksum

    return file_checksum(Path(inspect.getfile(inspect.unwrap(function))))
