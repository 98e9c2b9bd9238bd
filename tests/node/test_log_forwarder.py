from hypothesis import given
from hypothesis import strategies as st

from airflow_torch.node.log_forwarder import LONGEST_LINE, LineSplitter


def split(chunks):
    splitter = LineSplitter()
    return [line for chunk in chunks for line in splitter.feed(chunk, 0)] + splitter.finish()


@given(st.lists(st.text("aé✓%", min_size=1)), st.sampled_from(["\n", "\r\n"]), st.integers(1, 9))
def test_lines_come_out_whole_wherever_the_stream_is_cut(lines, end, size):
    content = "".join(line + end for line in lines).encode()

    assert split(content[start : start + size] for start in range(0, len(content), size)) == lines


def test_a_progress_bar_shows_its_first_and_last_state():
    assert split(f"\r\x1b[32m{percent}%\x1b[0m".encode() for percent in range(101)) == ["0%", "100%"]


def test_any_bytes_and_any_length_pass():
    long, odd = split([b"x" * 65_536] * 50 + [b"\ncaf\xe9\x00"])

    assert (long, odd) == ("x" * LONGEST_LINE + " [line cut]", "caf\\xe9")
