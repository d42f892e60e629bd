"""benches/jobs.rs in JAX: one step for all the jobs under `vmap`, in which those that have ended keep their state."""

import json
from statistics import median
from time import perf_counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
from hashed import floats, indices
from jax import Array
from jax_layers import Tree, mlp, mlp_loss, stacked

JOBS = 256
NUMBERS = np.arange(JOBS)
RATES = (1e-4 * (1 + NUMBERS % 16)).astype(np.float32)
LENGTHS = 100 + NUMBERS * 37 % 101


def member_step(state: Tree, rate: Array, is_running: Array, x: Array, y: Array) -> Tree:
    weights, moments, _ = state
    loss, gradients = jax.value_and_grad(mlp_loss)(weights, x, y)
    changes, moments = optax.adamw(rate, weight_decay=0.01).update(gradients, moments, weights)
    following = (optax.apply_updates(weights, changes), moments, loss)
    return jax.tree.map(lambda new, old: jnp.where(is_running, new, old), following, state)


step = jax.jit(jax.vmap(member_step, (0, 0, 0, None, None)), donate_argnums=0)
start_moments = jax.jit(jax.vmap(optax.adamw(0.0).init))


def train_all(x: Array, y: Array) -> tuple[list[float], float]:
    start = perf_counter()
    weights = jax.device_put(stacked([mlp(f"{number}.", 32, 64, 64, 8) for number in range(JOBS)]))
    state = (weights, start_moments(weights), jnp.zeros(JOBS))
    for number in range(LENGTHS.max()):
        state = step(state, RATES, number < LENGTHS, x, y)
        losses = np.array(state[2])
    return losses.tolist(), perf_counter() - start


if __name__ == "__main__":
    data = jax.device_put((floats("x", [64, 32], 1), indices("y", [64], 8)))
    first_losses, cold_s = train_all(*data)
    warm_s = median(train_all(*data)[1] for _ in range(3))
    print(json.dumps({"peer": "jax-expert", "cold_s": cold_s, "warm_s": warm_s, "losses": first_losses[:4]}))
