from airflow.sdk.log import mask_secret

from airflow_torch.hooks.secrets import secret_values


def test_the_nodes_learn_each_secret_in_env_and_args_and_nothing_else():
    mask_secret("first/dummy/secret")
    mask_secret("second-dummy-secret")
    env = {
        "DB": "postgres://me:first/dummy/secret@db",
        "API_KEY": "third-dummy",
        "TOKENIZERS_PARALLELISM": "false",
    }

    found = secret_values(env, ["--key=second-dummy-secret", "--epochs"])

    assert set(found) == {
        "first/dummy/secret",
        "first%2Fdummy%2Fsecret",
        "second-dummy-secret",
        "third-dummy",
    }
