"""The CoNLL parser, without Spark."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources import conll
from tests.support.conll import CHECKS, parse

CLEAN = "Ana\tB-PER\n#\tO\nran\tO\n\n#fun\tO\nin\tO\nÅs\tB-LOC\n"
SENTENCES = [(["Ana", "#", "ran"], ["B-PER", "O", "O"]), (["#fun", "in", "Ås"], ["O", "O", "B-LOC"])]
FORMS = {
    "clean": CLEAN,
    "spaces": CLEAN.replace("\t", " "),
    "aligned": CLEAN.replace("\t", "    "),
    "one line with spaces": CLEAN.replace("ran\t", "ran "),
    "columns before the tag": CLEAN.replace("\t", " NN B-NP "),
    "a column after the tag": "".join(f"{line}\t0.9\n" if line else "\n" for line in CLEAN.splitlines()),
    "numbered": "# id = 1\n1 Ana B-PER\n2 # O\n3 ran O\n\n1-2 #funin _\n1 #fun O\n2 in O\n3 Ås B-LOC",
    "documents": "-DOCSTART- -X- -X- O\n\n" + CLEAN.replace("\n\n", "\n-DOCSTART-\tO\n"),
    "comments": "# id 4\tdomain=en\n#made by me\n" + CLEAN.replace("\n\n", "\n# end\n\n#####\n# text = O\n"),
    "comments among spaces": "# first\n" + CLEAN.replace("\t", " ").replace("\n\n", "\n\n# text = O\n"),
    "a tab for a break": CLEAN.replace("\n\n", "\n\t\n"),
    "many breaks": "\n \n" + CLEAN.replace("\n\n", "\n \n\n\t \n") + "\n\n",
    "a header": "token\ttag\n" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "joined files": "\ufeff" + CLEAN.replace("\n\n", "\n\n\ufeff"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_files_sentences(form):
    assert parse(FORMS[form].encode()) == SENTENCES


@pytest.mark.parametrize("check", CHECKS)
@settings(max_examples=150)
@given(random=st.randoms(use_true_random=True))
def test_random_files(check, random):
    check(random)


@pytest.mark.parametrize(
    ("text", "message", "options", "sentence"),
    [
        ("a B-X O\nb O B-Y", r"columns \[1, 2\] could each", {"tagColumn": 1}, (["a", "b"], ["B-X", "O"])),
        ("a x NN\nb y VB", "no column has tags.*tagColumn", {"tagColumn": -1}, (["a", "b"], ["NN", "VB"])),
        ("B-X a\nO b", "tags before its tokens", {"tokenColumn": 1}, (["a", "b"], ["B-X", "O"])),
        ("7 a O\n7 b B-X", "may hold ids.*tokenColumn", {"tokenColumn": 1}, (["a", "b"], ["O", "B-X"])),
        ("#x HT\na NN", "Line 1 .*a comment or a token", {"comment": ""}, (["#x", "a"], ["HT", "NN"])),
        ("#x\na NN", "Line 1 .*a comment or a token", {"comment": "#"}, (["a"], ["NN"])),
        ("a B-X\nb I-X\nc ?", "Line 3 .*'\\?' is not", {"tagColumn": 1}, (list("abc"), ["B-X", "I-X", "?"])),
        ("café\tO", "Line 1 .*not utf-8.*encoding", {"encoding": "cp1252"}, (["café"], ["O"])),
    ],
)
def test_what_is_unclear_names_the_option_that_decides_it(text, message, options, sentence):
    with pytest.raises(DataError, match=message):
        parse(text.encode("cp1252"))
    assert parse(text.encode("cp1252"), **options) == [sentence]


def test_a_token_may_hold_spaces_where_tabs_separate():
    assert parse(b"New York\tNNP\n#\tSYM\n") == [(["New York", "#"], ["NNP", "SYM"])]


@pytest.mark.parametrize("form", ["clean", "spaces", "columns before the tag"])
def test_a_token_may_be_a_space(form):
    assert parse(FORMS[form].replace("ran", " ").encode())[0] == (["Ana", "#", " "], ["B-PER", "O", "O"])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"a O\r\n\r\n" * 5000 + b"\xe9 O", {}, "Line 10,001 of /x.conll is not utf-8.*'cp1252'.*'utf-16'"),
        (b"a O\n\x81 O", {"encoding": "cp1252"}, "Line 2 of /x.conll is not in the given encoding"),
        ("a O".encode("utf-16-le"), {}, "Line 1 .*holds a NUL.*'utf-16-le'"),
        ("a O".encode("utf-16-le"), {"encoding": "utf-16"}, "/x.conll .*'utf-16-le'"),
    ],
    ids=range(4),
)
def test_no_encoding_is_guessed(content, options, message):
    with pytest.raises(DataError, match=message):
        parse(content, **options)


@pytest.mark.parametrize("line", ["New York", "a\tNN\tO", "\tO", "#tag", "x" * 100_001 + "\tO"], ids=len)
def test_a_bad_line_is_shown_with_its_file_and_number(line):
    with pytest.raises(DataError) as raised:
        parse(f"{CLEAN}{line}\n".encode())
    assert f"Line 8 of /x.conll is {line[:200]!r}" in str(raised.value)


def test_a_file_without_breaks_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(conll, "MOST_TOKENS", 5)
    assert len(parse(b"a O\n" * 5)) == 1
    with pytest.raises(DataError, match=r"Line 6 .*may have 5 tokens"):
        parse(b"a O\n" * 9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tag_column": 1}, "Did you mean 'tagColumn'"),
        ({"tagColumn": 2}, "columns 0 to 1"),
        ({"tagColumn": 0}, "both tokens and tags"),
        ({"sep": ","}, "a tab or a space"),
        ({"encoding": "nope"}, "encoding must be"),
    ],
)
def test_a_wrong_option(options, message):
    with pytest.raises(ConfigurationError, match=message):
        parse(CLEAN.encode(), **options)
