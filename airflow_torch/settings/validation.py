"""The pydantic base of the operators' checked arguments.

Executors and training nodes have no pydantic, so nothing that they import or unpickle may come from here.
Code that runs there calls the functions in `arguments` directly.
"""

from collections.abc import Callable
from typing import Any, Literal, NewType, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic_core import PydanticUseDefault

from airflow_torch.errors import ConfigurationError
from airflow_torch.settings import arguments

Size = NewType("Size", int)  # in bytes, or like "64MiB"
ColumnNames = tuple[str, ...]  # one name, or a list

# Pydantic's own parsing differs from ours: it takes True for 1, "nan" for a number and "on" for True.
_PARSERS: dict[Any, Callable[[str, Any], Any]] = {
    int: arguments.as_int,
    float: arguments.as_float,
    bool: arguments.as_bool,
    Size: arguments.as_bytes,
    ColumnNames: arguments.as_column_names,
}
_LIMITS = {"ge": "at least", "le": "at most"}


class Arguments(BaseModel):
    """A field has the name of an operator's argument.

    With a default, it may be left empty in Airflow's trigger form.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)  # parsing a DAG builds no validator

    @classmethod
    def from_operator(cls, operator: object, **overrides: Any) -> Self:
        """Check the operator's rendered arguments, and report the first that is wrong."""
        given = {name: getattr(operator, name) for name in cls.model_fields}
        try:
            return cls.model_validate(given | overrides)
        except ValidationError as error:
            raise _to_configuration_error(error) from None

    @field_validator("*", mode="before")
    @classmethod
    def _parse(cls, value: Any, info: ValidationInfo) -> Any:
        name = str(info.field_name)
        field = cls.model_fields[name]
        if arguments.is_unset(value) and not field.is_required():
            raise PydanticUseDefault
        members = get_args(field.annotation)
        kind = members[0] if type(None) in members else field.annotation
        if get_origin(kind) is Literal:
            return arguments.as_choice(name, value, get_args(kind))
        return _PARSERS[kind](name, value) if kind in _PARSERS else value


def _to_configuration_error(error: ValidationError) -> ConfigurationError:
    first = error.errors()[0]
    name, details = ".".join(map(str, first["loc"])), first.get("ctx", {})
    if isinstance(ours := details.get("error"), ConfigurationError):
        return ours
    for key, words in _LIMITS.items():
        if key in details:
            return arguments.must_be(name, f"{words} {details[key]}".removesuffix(".0"), first["input"])
    return ConfigurationError(f"{name}: {first['msg']}.")
