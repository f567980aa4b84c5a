"""Train a logistic regression with JAX, with each batch sharded over all devices.

JAX_NUM_CPU_DEVICES=4 python examples/train_jax.py
"""

import json

import common
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import rowfeed as rf


def mean_loss(weights, batch):
    logits = batch["dense"] @ weights
    losses = jnp.logaddexp(0, logits) - logits * batch["label"]
    return jnp.mean(losses, where=batch["valid"])


@jax.jit
def train_step(weights, batch):
    loss, gradient = jax.value_and_grad(mean_loss)(weights, batch)
    return weights - 0.5 * gradient, loss


def main():
    options = common.parse_options(__doc__, "jax")
    mesh = Mesh(np.array(jax.devices()), ["rows"])
    loader = rf.Loader(
        options.data,
        options.batch_size * jax.local_device_count(),
        columns=common.COLUMNS,
        shuffle=True,
        # Batches of one shape fit the sharding and need no second compilation. `valid` marks the real rows.
        tail="pad",
        output="jax",
        device=NamedSharding(mesh, PartitionSpec("rows")),
    )

    weights, path = jnp.zeros(common.FEATURES), options.output / "checkpoint.json"
    if path.exists():
        saved = json.loads(path.read_text())
        weights = jnp.array(saved["weights"])
        loader.load_state_dict(saved["loader"])

    for epoch in range(loader.epoch, options.epochs):
        for step, batch in enumerate(loader, 1):
            weights, loss = train_step(weights, batch)
            # An epoch's last batch has advanced loader.epoch.
            if step % options.save_every == 0 or loader.epoch > epoch:
                state = {"weights": weights.tolist(), "loader": loader.state_dict()}
                path.with_suffix(".tmp").write_text(json.dumps(state))
                path.with_suffix(".tmp").replace(path)
        print(f"epoch {epoch}: loss {loss:.3f}")


if __name__ == "__main__":
    main()
