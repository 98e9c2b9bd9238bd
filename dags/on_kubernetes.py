"""Runs a function on a pod for each node, and holds no worker slot meanwhile.

docker/kubernetes has a Dockerfile for the image, and the Role that the connection's account needs.
"""

from airflow.sdk import DAG, Param, task

from airflow_torch import Kubernetes


def text(title, description):
    return Param(None, type=["null", "string"], title=title, description=description)


FORM = {
    "image": Param("torch-node:1", type="string", title="Image", description="One with Python and torch"),
    "workspace": Param(
        "s3://ml/torch", type="string", title="Workspace", description="The pods must reach it"
    ),
    "storage": text("Storage", "A connection with the workspace's credentials"),
    "cluster": text("Cluster", "A kubernetes connection. With none, the cluster that Airflow runs in"),
    "pod": text("Pod template", "A YAML file, for volumes, tolerations and the like"),
    "nodes": Param(2, type="integer", minimum=1, maximum=64, title="Nodes"),
    "gpus": Param(0, type="integer", minimum=0, maximum=16, title="GPUs", description="On each node"),
}


@task.torchrun(
    launcher=Kubernetes(
        conn_id="{{ params.cluster }}", image="{{ params.image }}", pod_template="{{ params.pod }}"
    ),
    workspace="{{ params.workspace }}",
    storage_conn_id="{{ params.storage }}",
    nnodes="{{ params.nodes }}",
    gpus_per_node="{{ params.gpus }}",
    deferrable=True,
    retries=3,  # a retry attaches to the Job
)
def train():
    """Learns that y is 3x."""
    import torch

    from airflow_torch import training

    with training.start(seed=0) as run:
        layer = torch.nn.Linear(1, 1, bias=False)
        model = run.wrap(layer)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.resume(model=model, optimizer=optimizer)  # after an eviction, say
        while run.global_step < 200:
            x = torch.randn(32, 1, device=run.device)
            run.backward(loss := (model(x) - 3 * x).square().mean())
            run.step(optimizer)
            run.log(loss=loss)
            run.checkpoint(every=50)
        run.save_model(model)
    return layer.weight.item()


with DAG("on_kubernetes", schedule=None, doc_md=__doc__, params=FORM):
    train()
