import json
from urllib.parse import quote, quote_plus

import pytest

from airflow_torch.masking import SecretFinder, mask_data, secrets_in_options, text_masker


def test_a_secret_is_masked_in_each_spelling_and_ordinary_values_stay():
    secret = 'dummy "first"/line\ndummy-second-line'
    options = {"key": "an-id-only", "token": "cloud", "pwd": "abc", "client": {"password": secret}}
    mask = text_masker(secrets_in_options({"s3": options}))

    forms = [secret, quote(secret), quote_plus(secret), json.dumps(secret)[1:-1]]
    assert set(map(mask, forms)) == {"***"}
    assert mask("an-id-only cloud abc") == "an-id-only cloud abc"


@pytest.mark.parametrize(
    ("name", "in_code"),
    [
        ("client_secret", True),
        ("api_key", True),
        ("hf_token", True),
        ("sort_key", False),
        ("eos_token", False),
    ],
)
def test_any_key_or_token_is_a_secret_among_options_but_not_in_code(name, in_code):
    assert secrets_in_options({name: "some-words"}) == ["some-words"]
    assert SecretFinder().is_named_secret(name, "some-words") == in_code


def test_a_secret_that_holds_another_is_masked_whole():
    mask = text_masker(["dummy", "dummy-and-more"])

    assert mask_data({"dummy": [("dummy-and-more", 1)]}, mask) == {"dummy": [("***", 1)]}


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("git+https://dummy_0123456789abcdef@host/a", "git+https://***@host/a"),
        ("https://dummy_0123456789abcdef:x-oauth-basic@host/a", "https://***:***@host/a"),
        (
            "https://host/a?X-Amz-Security-Token=dummy%2Btoken&b=1",
            "https://host/a?X-Amz-Security-Token=***&b=1",
        ),
        ("Authorization: Basic ZHVtbXk6ZHVtbXk=", "Authorization: Basic ***"),
        ("Bearer dummy-0123456789abcdef", "Bearer ***"),
        (
            "https://hooks.example.com/services/T1/B2/" + "x" * 24,
            "https://hooks.example.com/services/T1/B2/***",
        ),
        (
            "https://host/api/webhooks/12/" + "dummy0123456789-_" * 4 + "?wait=1",
            "https://host/api/webhooks/12/***?wait=1",
        ),
        (f"https://host/webhookb2/{'1' * 36}@{'2' * 36}/In/{'3' * 32}", "https://host/webhookb2/***/In/***"),
        (f"No reply from https://host/hooks/{'x' * 24}.", "No reply from https://host/hooks/***."),
        (f"https://host/webhooks/all-the-events-of-2024/{'0' * 32}.csv", None),
        (f"https://host/{'0' * 32}/hooks/a", None),
        (f"https://host/notebooks/{'0' * 32}", None),
        ("https://host/datasets/flights-2013@main/a", None),
        ("https://team@host/a", None),
        ("https://bucket-0123456789.example.com:8080/a@b", None),
        ("abfss://container-0123456789@account/a", None),
        ("Basic configuration", None),
    ],
)
def test_a_token_in_an_address_or_a_header_is_masked(text, masked):
    assert SecretFinder().mask(text) == (masked or text)
