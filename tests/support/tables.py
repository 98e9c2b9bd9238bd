"""Delta and Iceberg tables with a history, written by their own libraries.

Neither library writes deletes that leave a file in place, and deltalake renames no column. Those commits
follow the formats' specifications, and the libraries' own reading of them is what the tests compare with.
"""

import base64
import json
import struct
import uuid
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.types import DoubleType, LongType, StringType
from pyroaring import BitMap64

from airflow_torch.storage.deltalake_options import deltalake_uri_and_options

DAYS = [date(2026, 1, day) for day in (1, 2, 3)]
_B85 = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"
_Z85 = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def rows(ids):
    return pa.table(
        {
            "id": pa.array(ids, pa.int32()),
            "day": [DAYS[number % 3] for number in ids],
            "stops": [[{"zone": f"z{number}", "km": number / 2}] if number % 4 else [] for number in ids],
            "fare": [float(number) for number in ids],
        }
    )


def by_id(table):
    return sorted(table.to_pylist(), key=lambda row: row["id"])


class Delta:
    def __init__(self, root):
        self.root = root
        self._uri, self._options = deltalake_uri_and_options(root)

    @classmethod
    def with_history(cls, root):
        self = cls(root)
        self.write(rows(range(30)), partition_by=["day"], configuration={"delta.columnMapping.mode": "name"})
        self.write(rows(range(30, 60)))
        self.table().delete("id = 2")
        self.table().update({"fare": "-1"}, predicate="id = 31")
        self.rename({"fare": "price", "zone": "area", "day": "date"}, added="fare")
        self.delete_in_place([0, 3, 8])
        return self

    def table(self, version=None):
        return DeltaTable(self._uri, version, self._options)

    def read(self, version=None):
        return by_id(pa.table(self.table(version).scan()))

    def write(self, table, **settings):
        write_deltalake(self._uri, table, mode="append", storage_options=self._options, **settings)

    def rename(self, names, added):
        metadata = self._actions("metaData")[-1]
        text = metadata["schemaString"]
        for old, new in names.items():
            text = text.replace(f'"name":"{old}"', f'"name":"{new}"')
        schema, mapping = (
            json.loads(text),
            {"delta.columnMapping.id": 99, "delta.columnMapping.physicalName": "c99"},
        )
        schema["fields"].append({"name": added, "type": "long", "nullable": True, "metadata": mapping})
        metadata["configuration"]["delta.columnMapping.maxColumnId"] = "99"
        partitions = [names.get(name, name) for name in metadata["partitionColumns"]]
        self.commit(
            {"metaData": metadata | {"schemaString": json.dumps(schema), "partitionColumns": partitions}}
        )

    def delete_in_place(self, positions, features=("columnMapping", "deletionVectors")):
        """From the file that was added last, with a deletion vector."""
        bitmap, add = (
            struct.pack("<I", 1681511377) + BitMap64(positions).serialize(),
            self._actions("add")[-1],
        )
        text = base64.b85encode(bitmap, pad=True).translate(bytes.maketrans(_B85, _Z85)).decode()
        vector = {
            "storageType": "i",
            "pathOrInlineDv": text,
            "sizeInBytes": len(bitmap),
            "cardinality": len(positions),
        }
        self.commit(
            self.protocol(*features),
            {
                "remove": {
                    "path": add["path"],
                    "dataChange": True,
                    "deletionVector": add.get("deletionVector"),
                }
            },
            {"add": add | {"deletionVector": vector}},
        )

    def protocol(self, *features):
        versions = {"minReaderVersion": 3, "minWriterVersion": 7}
        return {"protocol": versions | {"readerFeatures": features, "writerFeatures": features}}

    def commit(self, *actions):
        file = self.root / f"_delta_log/{self.table().version() + 1:020}.json"
        file.write_bytes("\n".join(map(json.dumps, actions)).encode())

    def _actions(self, kind):
        logs = (file for file in (self.root / "_delta_log").children() if file.name.endswith(".json"))
        lines = (json.loads(line) for file in logs for line in file.read_bytes().splitlines())
        return [action[kind] for action in lines if kind in action]


class Iceberg:
    def __init__(self, folder, warehouse, **properties):
        self.uri = f"sqlite:///{folder}/catalog.db"
        catalog = SqlCatalog("lake", uri=self.uri, warehouse=warehouse, **properties)
        catalog.create_namespace("city")
        self.table = catalog.create_table("city.trips", rows([1]).schema)
        self.table.update_spec().add_identity("day").commit()

    def with_history(self):
        table = self.table
        table.append(rows(range(30)))
        table.manage_snapshots().create_tag(table.current_snapshot().snapshot_id, "first").commit()
        table.delete("id = 2")
        table.overwrite(rows([7]).set_column(3, "fare", pa.array([-1.0])), "id = 7")
        with table.update_schema() as change:
            change.rename_column("fare", "price").rename_column("stops.element.zone", "area")
            change.update_column("id", LongType()).add_column(("stops", "note"), StringType())
        table.update_schema().add_column("fare", DoubleType()).commit()
        stops = [[{"area": "new", "km": 1.0, "note": "added"}]]
        table.append(pa.table({"id": [100], "day": DAYS[:1], "stops": stops, "price": [1.0], "fare": [2.0]}))
        self.delete_in_place([0, 3, 8])
        return self

    def read(self, **scan):
        return by_id(self.table.scan(**scan).to_arrow())

    def delete_in_place(self, positions, content=DataFileContent.POSITION_DELETES):
        """From the largest file, with a file of deletes."""
        data = max((task.file for task in self.table.scan().plan_files()), key=lambda file: file.record_count)
        output = self.table.io.new_output(f"{self.table.location()}/data/{uuid.uuid4()}-deletes.parquet")
        with output.create() as stream:
            pq.write_table(
                pa.table({"file_path": [data.file_path] * len(positions), "pos": positions}), stream
            )
        deletes = DataFile.from_args(
            content=content,
            file_path=output.location,
            file_format=FileFormat.PARQUET,
            partition=data.partition,
            record_count=len(positions),
            file_size_in_bytes=len(output),
        )
        deletes.spec_id = data.spec_id
        with self.table.transaction() as change, change.update_snapshot().fast_append() as snapshot:
            snapshot.append_data_file(deletes)
