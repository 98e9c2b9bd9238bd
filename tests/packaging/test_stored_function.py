"""A stored function gives the same results with its files gone, and holds only what it needs."""

import json
import linecache
import sys
import textwrap
from dataclasses import asdict

import pytest

from airflow_torch.errors import ConfigurationError
from airflow_torch.masking import SecretFinder
from airflow_torch.packaging import function_capture
from airflow_torch.packaging.function_capture import capture_function
from airflow_torch.packaging.imports import importable
from airflow_torch.packaging.stored_function import StoredFunction

SECRET = "k7Qw-93hfPz2mX81"
HELPERS = """
import airflow
LIMIT, UNUSED = 3, "stays behind"
class Base:
    def twice(self, x): return 2 * x
def clip(x): return min(x, LIMIT)
"""


@pytest.fixture
def store(tmp_path):
    """Runs a script that defines `f`, stores that, and takes the files away."""

    def store(source, helpers=HELPERS, **kwargs):
        files = {tmp_path / "script.py": textwrap.dedent(source), tmp_path / "stored_helpers.py": helpers}
        for file, text in files.items():
            file.write_text(text)
        with importable(tmp_path):
            module = sys.modules["the_script"] = type(sys)("the_script")
            module.__file__ = str(tmp_path / "script.py")
            exec(compile(files[tmp_path / "script.py"], module.__file__, "exec"), vars(module))
            stored = capture_function(module.f, kwargs, SecretFinder([SECRET]))
        for file in files:
            file.unlink()
        linecache.checkcache()
        del sys.modules["the_script"]
        sys.modules.pop("stored_helpers", None)
        return StoredFunction(**json.loads(json.dumps(asdict(stored))))

    return store


def call(stored, *arguments, **given):
    function, kwargs = stored.load("build", given)
    return function(*arguments, **kwargs)


FORMS = {
    "a sibling module": "import stored_helpers as h\ndef f(x): return h.Base().twice(h.clip(x))",
    "imports in the body": """
        def f(x):
            import math, stored_helpers
            from stored_helpers import Base as B
            return B().twice(stored_helpers.clip(math.floor(x)))
    """,
    "a module by name": "import stored_helpers as h\ndef f(x): return getattr(h, 'cl' + 'ip')(x) * 2",
    "classes that name each other": """
        from stored_helpers import Base
        class A(Base):
            def make(self): return B()
            def twice(self, x): return super().twice(x) - 4
        class B(A):
            @property
            def factor(self): return 1
        def f(x): return A().make().twice(x) * B().factor
    """,
    "a closure and a lambda": """
        def make(n):
            return [lambda x: 0, lambda x, m=n - 1: x * n - m - 3][1]
        f = make(2)
    """,
    "a local class": """
        def make(n):
            class Local:
                size = n
                def __call__(self, x, more=n + 1): return x + more - self.size
            return Local()
        f = make(7)
    """,
    "dataclasses, enums and tuples": """
        from dataclasses import dataclass, field
        from enum import Enum
        from typing import ClassVar, Generic, NamedTuple, TypeVar
        T = TypeVar("T")
        class Kind(Enum):
            ONE = 1
        class Pair(NamedTuple):
            a: int
            b: int = 0
        @dataclass(frozen=True)
        class Config(Generic[T]):
            shared: ClassVar[int] = 0
            kind: Kind
            sizes: list = field(default_factory=list)
        CONFIG = Config(Kind.ONE, [Pair(5)])
        def f(x): return CONFIG.sizes[0].a + (CONFIG == Config(Kind.ONE, [Pair(x)])) + Config.shared
    """,
    "decorators": """
        import functools
        def plus(n):
            def wrap(function):
                @functools.wraps(function)
                def wrapper(x): return function(x) + n
                return wrapper
            return wrap
        @plus(1)
        @functools.cache
        def g(x): return x
        f = functools.partial(plus(0)(lambda x: g(x)))
    """,
    "a registry": """
        KINDS = {}
        def register(kind):
            KINDS[kind.__name__] = kind
            return kind
        @register
        class Six:
            value = 6
        def f(x): return KINDS.get("Six").value
    """,
    "what was set later": """
        import os
        os.environ["STORED_SIZE"] = "2"
        class A:
            size = int(os.environ.pop("STORED_SIZE"))
            more = 0
            def go(self): return 0
        def go(self): return self.size + self.more + self.most
        A.more, A.most, A.go = 1, 3, go
        def f(x): return A().go()
    """,
    "shared globals": """
        _value = None
        def put(x):
            global _value
            _value = x
        def f(x):
            put(x + 1)
            return _value
    """,
    "libraries and their objects": """
        import re, xml.dom.minidom
        import numpy as np
        PATTERN, TABLE = re.compile("[0-9]"), np.arange(10.0)
        def f(x):
            text = xml.dom.minidom.parseString("<a>6</a>").toxml()
            return TABLE[int(PATTERN.findall(text)[-1])]
    """,
}


@pytest.mark.parametrize("source", FORMS.values(), ids=FORMS)
def test_it_runs_without_its_files(store, source):
    stored = store(textwrap.dedent(source) + "\nTOP_LEVEL = 'stays behind'")
    assert stored.gaps("build") == []
    assert call(stored, 5) == 6
    assert "stays behind" not in str(asdict(stored))
    assert "airflow" not in stored.packages


def test_two_with_modules_of_one_name_keep_apart(store):
    source = "def f(x):\n    from stored_helpers import clip\n    return clip(x)"
    one, other = store(source), store(source, HELPERS.replace("= 3,", "= 4 ,"))
    assert [call(one, 9), call(other, 9), call(one, 9)] == [3, 4, 3]
    assert "stored_helpers" not in sys.modules


def test_only_the_settings_that_are_used_are_stored(store):
    stored = store(f"""
        from argparse import Namespace
        args, CONFIG = Namespace(size=2, password="{SECRET}"), {{"more": 1, "key": "{SECRET}"}}
        def f(x):
            "Try postgresql://me:{SECRET}@db."
            return x * args.size + CONFIG["more"]  # {SECRET}
    """)
    assert (call(stored, 2), stored.gaps("build")) == (5, [])
    assert SECRET not in str(asdict(stored))


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (f"held = 'Bearer {SECRET}'", "holds a secret"),
        ("held = {'db': [{'password': 'hunter22'}]}", "holds a secret"),
        ("held = 'postgresql://me:hunter22@db/x'", "holds a secret"),
        ("import types; held = types.SimpleNamespace(api_key='hunter22')", "holds a secret"),
        ("import os; held = os.environ['SERVICE_PASSWORD'].encode()", "holds a secret"),
        ("held = [{'auth': ('me', 'hunter22')}]", "holds a secret"),
        ("held = {'wandb_key': '0123456789abcdef0123'}", "holds a secret"),
        ("import threading; held = threading.Lock()", "a lock cannot be stored"),
        ("from airflow.sdk import Variable as held", "needs Airflow"),
        ("held = bytes(20_000)", "takes over"),
    ],
)
def test_a_global_that_cannot_be_stored_fails_only_the_call_that_needs_it(store, monkeypatch, line, reason):
    monkeypatch.setenv("SERVICE_PASSWORD", "hunter2222")
    monkeypatch.setattr(function_capture, "MOST_BYTES", 10_000)
    stored = store(f"{line}\ndef f(x): return x or held")
    (gap,) = stored.gaps("build")
    assert reason in gap
    assert call(stored, 1) == 1
    with pytest.raises(ConfigurationError, match=f"uses held, .*{reason}"):
        call(stored, 0)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("def f(x): return dict(password='hunter22')", "the source of f holds a secret"),
        (f"KEY = '{SECRET}'\ndef f(x, key=KEY): pass", "is defined with KEY, and it holds a secret"),
        ("f = eval('lambda x: x')", "cannot be found"),
        ("def f(x):\n    from stored_helpers import absent", "raised AttributeError"),
    ],
)
def test_code_that_cannot_be_stored_says_why(store, source, reason):
    stored = store(source)
    assert not stored.definitions
    with pytest.raises(ConfigurationError, match=f"{reason}.*Pass build"):
        call(stored, 1)


def test_a_secret_argument_must_be_given_again(store):
    words = {"tokenizer": "bert-base-uncased", "eos_token": "<|endoftext|>", "sort_key": "sentence1"}
    stored = store("def f(x, **kwargs): return kwargs", hf_token="hf_abcdefgh", **words)
    with pytest.raises(ConfigurationError, match=r"'hf_token'.*Pass it in build_kwargs"):
        call(stored, 1)
    assert call(stored, 1, hf_token="new") == {"hf_token": "new", **words}


def test_a_missing_library_is_named():
    with pytest.raises(ConfigurationError, match="needs the module 'no_such_library'"):
        call(StoredFunction("f", {"import": "no_such_library"}))


def test_an_array_in_a_class_or_a_default_keeps_its_value(store):
    stored = store(
        """
        import numpy as np
        class Net:
            drawn = np.random.rand(3)
            mean = None
        Net.mean = np.float32(3)
        def shifted(by=np.random.rand(2)): return by
        WANTED = [*Net.drawn.tolist(), 3, *shifted().tolist()]
        def f(): return [*Net.drawn, Net.mean, *shifted()], WANTED
        """
    )

    found, wanted = stored.load("build")[0]()
    assert found == wanted
