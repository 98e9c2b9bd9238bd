"""Names a task's arguments, so that a new try can tell whether they have changed."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from airflow_torch.masking import is_too_short_for_secret
from airflow_torch.settings.arguments import is_template

# Airflow masks whatever has "token" in its name. A service's token has it at the end.
_OF_TEXT_MODELS = re.compile(
    r"(?<!api_)(?<!access_)(?<!auth_)(?<!hf_)token(s|_[a-z])|tokeni[sz]", re.IGNORECASE
)
_CREDENTIAL = re.compile(r"[\w.~+/=:|, -]{8,}")


def without_try_number(template: Any, rendered: Any) -> Any:
    """A rendered argument, but with the templates that use the try's number as they were written."""
    return _map_templates(template, rendered, lambda text, item: text if "try_number" in text else item)


def masked_settings(template: Any, rendered: Any) -> list[Any]:
    """What came from Variables such as `max_tokens`, which Airflow takes for secrets."""
    pairs: list[tuple[str, Any]] = []
    _map_templates(template, rendered, lambda text, item: pairs.append((text, item)))
    pattern = re.compile(rf"\bvar\.[^}}]*({_OF_TEXT_MODELS.pattern})", re.IGNORECASE)
    return [item for text, item in pairs if pattern.search(text)]


def env_inputs(template: Any, env: Mapping[str, str], mask: Callable[[Any], Any]) -> dict[str, Any]:
    """A new secret, or the try's number, must not discard a checkpoint. `mask` is Airflow's."""
    env = dict(sorted(env.items()))
    steady = without_try_number(template, env)
    settings = {f"env {name}": mask(value) for name, value in steady.items() if _is_setting(name, value)}
    return {"env": mask(steady), **settings, "Variables in env": masked_settings(template, env)}


def _is_setting(name: str, value: str) -> bool:
    """Whether a variable that Airflow masks by its name is no secret, as TOKENIZER or EOS_TOKEN=</s>."""
    is_token = "token" in name.lower()
    return is_too_short_for_secret(value) or (
        is_token and bool(_OF_TEXT_MODELS.search(name) or not _CREDENTIAL.fullmatch(value))
    )


def _map_templates(template: Any, rendered: Any, change: Callable[[str, Any], Any]) -> Any:
    """`change` gets each template with what it became."""
    if isinstance(rendered, dict):
        templates = template if isinstance(template, dict) else {}
        return {key: _map_templates(templates.get(key), item, change) for key, item in rendered.items()}
    if isinstance(rendered, list | tuple):
        is_alike = isinstance(template, list | tuple) and len(template) == len(rendered)
        return (
            [_map_templates(*pair, change) for pair in zip(template, rendered, strict=True)]
            if is_alike
            else rendered
        )
    return change(template, rendered) if isinstance(template, str) and is_template(template) else rendered
