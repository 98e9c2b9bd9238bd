"""An error's advice names an operator's arguments. Whoever has only the DAG's form needs its fields."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from airflow_torch.errors import AirflowTorchError, UserCodeError

_PARAM = re.compile(r"""\bparams(?:\.|\[["'])(\w+)""")


def form_fields(operator: Any) -> dict[str, list[str]]:
    """The titles of the params in each argument's template. Call it before they are rendered."""
    params = operator.params
    titles = {name: params.get_param(name).schema.get("title") or name for name in params}
    templates = {name: getattr(operator, name, None) for name in operator.template_fields}
    return {
        argument: list(dict.fromkeys(titles[name] for name in _PARAM.findall(template) if name in titles))
        for argument, template in templates.items()
        if isinstance(template, str)
    }


@contextmanager
def with_form_advice(fields: Mapping[str, list[str]]) -> Iterator[None]:
    """Adds it to the first line of an error in the block, which is the line that the tab shows."""
    try:
        yield
    except AirflowTorchError as error:
        summary, end_of_line, details = str(error).partition("\n")
        named = [
            f"{argument} comes from " + " and ".join(f'"{title}"' for title in titles)
            for argument, titles in fields.items()
            if titles and re.search(rf"(?<![\w/.-]){argument}(?![\w/-])", summary)
        ]
        if named and not isinstance(error, UserCodeError):
            advice = f"In the form that starts a run, {', and '.join(named)}."
            error.args = (f"{summary} {advice}{end_of_line}{details}",)
        raise
