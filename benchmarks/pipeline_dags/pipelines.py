"""The table through our operators, and through stock parts. Both train one linear model on 2 ranks."""

from airflow.sdk import DAG, task

from airflow_torch import PrepareOperator, RepartitionOperator, TorchrunOperator, features

FLOATS = [f"f{number}" for number in range(32)]
CATEGORIES = [f"c{number}" for number in range(8)]
PARAMS = {"source": "", "workspace": ""}

with DAG("ours", params=PARAMS, default_args={"workspace": "{{ params.workspace }}"}):
    rows = RepartitionOperator(task_id="repartition", source="{{ params.source }}")
    encoded = {
        "x": features.Numeric(FLOATS, standardize=False),
        "categories": features.Categorical(CATEGORIES),
        "y": features.Column("label"),
    }
    shards = PrepareOperator(task_id="prepare", dataset=rows.output, features=encoded)
    TorchrunOperator(task_id="train", script="../pipeline_train.py", dataset=shards.output, nproc_per_node=2)


def local_spark():
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.master("local[2]").config("spark.driver.memory", "4g")
    return builder.config("spark.ui.enabled", "false").getOrCreate()


@task
def stock_repartition(params=None):
    target = f"{params['workspace']}/rows"
    with local_spark() as spark:
        # Its loader takes a row at a time, and is far faster with arrays than with 41 columns.
        packed = (f"array({', '.join(FLOATS)}) x", f"array({', '.join(CATEGORIES)}) categories", "label")
        spark.read.parquet(params["source"]).selectExpr(*packed).repartition(2).write.parquet(target)
    return target


@task
def stock_train(path):
    from pyspark.ml.torch.distributor import TorchDistributor

    def train(rows_per_rank):
        import torch
        from pyspark.ml.torch.distributor import _get_spark_partition_data_loader

        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 1))
        optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), 0
        loader = _get_spark_partition_data_loader(rows_per_rank, batch_size=1024)
        for _ in range(10):
            for x, _, y in loader:
                torch.nn.functional.binary_cross_entropy_with_logits(
                    model(x).squeeze(1), y.float()
                ).backward()
                optimizer.step()
                optimizer.zero_grad()
                seen += len(y)
        return seen

    with local_spark() as spark:
        rows = spark.read.parquet(path)
        distributor = TorchDistributor(num_processes=2, local_mode=False, use_gpu=False)
        each = rows.count() // 2
        if distributor._train_on_dataframe(train, rows.repartition(2), each) != 10 * each:
            raise RuntimeError("TorchDistributor did not train on every row.")


with DAG("stock", params=PARAMS):
    stock_train(stock_repartition())
