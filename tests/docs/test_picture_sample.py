import pyarrow as pa
import pytest

from airflow_torch import training
from tests.prepare.test_images import CUT, GOOD, bad_rows


@pytest.mark.samples("images#a-table-of-paths")
def test_fetched_pictures_are_prepared_without_the_broken_one(stage):
    files = [stage.folder / f"{number}.jpg" for number in range(3)]
    for file, content in zip(files, [GOOD[0], CUT, GOOD[1]], strict=True):
        file.write_bytes(content)
    stage.run(rows=stage.upstream(pa.table({"photo": list(map(str, files)), "label": ["a", "b", "c"]})))

    [batch] = training.Loader(result := stage.execute("prepare"), batch_size=3, shuffle=False)
    assert (batch["pixels"].shape, batch["y"].tolist()) == ((2, 3, 224, 224), [0, 2])
    assert {bad["file"] for bad in bad_rows(result)} == {str(files[1])}
