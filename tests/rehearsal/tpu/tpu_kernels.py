"""The kernels that only a TPU can compile, in plain JAX and on their own layouts."""

import jax
import jax.numpy as jnp
import numpy as np


def plain_mesh(shape, names, *, devices=None):
    """The CPU's devices have no coordinates to order them by."""
    return jax.sharding.Mesh(np.reshape(devices or jax.devices(), shape), names)


def paged_attention(as_cache_rows, padded_to):
    def kernel(
        queries,
        keys,
        values,
        cache,
        lengths,
        page_table,
        query_starts,
        distribution,
        sinks=None,
        *,
        sm_scale,
        sliding_window=None,
        soft_cap=None,
        q_scale=None,
        k_scale=None,
        v_scale=None,
        update_kv_cache=True,
        use_causal_mask=True,
        **tuning,
    ):
        assert use_causal_mask and sinks is None and q_scale is None
        tokens, _, size = queries.shape
        kv_heads, page_size, sequences = keys.shape[1], cache.shape[1], distribution[-1]
        page_table = page_table.reshape(len(lengths), -1)

        row = jnp.arange(tokens)
        is_real = row < query_starts[sequences]
        ends = jnp.where(jnp.arange(len(lengths)) < sequences, query_starts[1:], tokens)
        owner = jnp.searchsorted(ends, row, side="right").clip(max=len(lengths) - 1)
        position = lengths[owner] - (ends[owner] - row)
        if update_kv_cache:
            page = jnp.where(is_real, page_table[owner, position // page_size], len(cache))
            cache = cache.at[page, position % page_size].set(as_cache_rows(keys, values), mode="drop")

        width = -(-size // padded_to) * padded_to
        grouped = queries.astype(jnp.float32).reshape(tokens, kv_heads, -1, size)

        def attend(sequence, output):
            stored = cache[page_table[sequence]].reshape(page_table.shape[1] * page_size, -1, 2, width)
            past_keys, past_values = jnp.unstack(stored[:, :kv_heads, :, :size].astype(jnp.float32), axis=2)
            scores = jnp.einsum("thgd,phd->thgp", grouped, past_keys) * sm_scale * (k_scale or 1)
            scores = soft_cap * jnp.tanh(scores / soft_cap) if soft_cap else scores
            distance = position[:, None] - jnp.arange(len(stored))
            visible = (distance >= 0) & (distance < (sliding_window or len(stored)))
            weights = jax.nn.softmax(scores, where=visible[:, None, None])
            mixed = jnp.einsum("thgp,phd->thgd", weights, past_values) * (v_scale or 1)
            its_own = is_real & (owner == sequence)
            return jnp.where(its_own[:, None, None], mixed.reshape(output.shape).astype(output.dtype), output)

        return jax.lax.fori_loop(0, sequences, attend, jnp.zeros_like(queries)), cache

    return kernel


def grouped_matmul(
    lhs, rhs, group_sizes, rhs_scale=None, rhs_bias=None, *, preferred_element_type=None, fuse_act=None, **tuning
):
    assert rhs_scale is None and len(rhs) == len(group_sizes), "quantised or sharded experts"
    group = jnp.searchsorted(jnp.cumsum(group_sizes), jnp.arange(len(lhs)), side="right")
    products = jnp.einsum("tk,gkn->tgn", lhs, rhs, preferred_element_type=jnp.float32)
    products = products if rhs_bias is None else products + rhs_bias[:, 0]
    result = jnp.einsum("tgn,tg->tn", products, jax.nn.one_hot(group, len(rhs)))
    if fuse_act:
        gate, up = jnp.split(result, 2, axis=-1)
        result = {"silu": jax.nn.silu}[fuse_act](gate) * up
    return result.astype(preferred_element_type or lhs.dtype)
