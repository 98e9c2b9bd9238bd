"""Random CoNLL files whose sentences are known, for the property tests and the fuzzer."""

import bz2
import gzip
import io
import zipfile
from dataclasses import dataclass

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.conll import open_conll
from airflow_torch.storage.location import Location

TOKENS = [
    *("the", "Oslo", "é", "東京", "😀", "O", "I", "B", "1", "2", "3.5", "00123", "NA", "null", ",", ";", "|"),
    *("#", "##", "#tag", "#1", '"', "'", "\\", "=", "-", "_", "a\xa0b", "a\u2028b", "\x85", "\xa0", "\x1c"),
]
TAGS = ["O", "O", "O", "B-PER", "I-PER", "B-creative-work", "S-LOC"]
COMMENTS = ["# sent_id = 7", "# text = O", "# a remark here", "#begin document (a); part 000", "# newdoc"]
BREAKS = ["", "", "\t", " ", " \t ", "\xa0"]
ENCODINGS = ["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]


def zipped(content, name="data"):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return sink.getvalue()


def parse(content, **options):
    """[(tokens, tags)]"""
    options = {name.lower(): str(value) for name, value in options.items()}
    with open_conll(io.BufferedReader(io.BytesIO(content)), Location("/x.conll"), options) as parser:
        return list(parser)


@dataclass
class Sample:
    sentences: list
    lines: list
    token_lines: list  # indexes into lines
    ending: str
    encoding: str

    def options(self):
        return {} if self.encoding.startswith("utf-8") else {"encoding": self.encoding}

    def content(self):
        return self.ending.join(self.lines).encode(self.encoding)


def sample(random):
    separator, extra = random.choice(["\t", "\t", " ", "  "]), random.choice([[], [], ["NN"], ["NN", "B-NP"]])
    sentences = [(["It", "Oslo"], ["O", "B-LOC"])]
    for _ in range(random.randrange(6)):
        length = random.randint(1, 6)
        sentences.append((random.choices(TOKENS, k=length), random.choices(TAGS, k=length)))
    lines, token_lines = [], []
    for tokens, tags in sentences:
        if random.random() < 0.2:
            lines += [separator.join(["-DOCSTART-", *["-X-"] * len(extra), "O"]), ""][: random.randint(1, 2)]
        lines += random.choices(COMMENTS, k=random.choice([0, 0, 1, 2]))
        for token, tag in zip(tokens, tags, strict=True):
            token_lines.append(len(lines))
            lines.append(separator.join([token, *extra, tag]) + random.choice(["", "", "", " ", "\t"]))
        lines += random.choices(BREAKS, k=random.randint(1, 3))
    lines = lines[: random.randint(token_lines[-1] + 1, len(lines))]
    return Sample(
        sentences, lines, token_lines, random.choice(["\n", "\r\n", "\r"]), random.choice(ENCODINGS)
    )


def packed(content, random):
    return random.choice([bytes, bytes, bytes, gzip.compress, bz2.compress, zipped])(content)


def check_whole(random):
    made = sample(random)
    assert parse(packed(made.content(), random), **made.options()) == made.sentences, made
    return "right"


def check_lost_tag(random):
    """A token without its tag is an error. It is never dropped, or given another's."""
    made = sample(random)
    index = random.choice(made.token_lines[2:] or [1 + made.token_lines[0]])
    made.lines[index] = random.choice(["word", "#tag"])
    try:
        found = parse(made.content(), **made.options())
    except DataError:
        return "refused"
    raise AssertionError((made, found))


def check_damaged(random):
    """Any bytes give sentences of whole pairs, or an error that names the file."""
    made = sample(random)
    content = bytearray(packed(made.content(), random))
    for _ in range(random.randint(1, 4)):
        at = random.randrange(len(content) + 1)
        piece = random.choice([b"", b"\t", b" ", b"\n", b"#", b"\0", random.randbytes(random.randint(1, 4))])
        content[at : at + random.choice([0, 1, 1, 5, 1000])] = piece
    try:
        found = parse(bytes(content), **made.options())
    except (DataError, ConfigurationError) as error:
        message = str(error)
    else:
        assert all(len(tokens) == len(tags) > 0 and all(tokens + tags) for tokens, tags in found), content
        return "read"
    assert "/x.conll" in message, message
    return "refused"


CHECKS = (check_whole, check_lost_tag, check_damaged)
