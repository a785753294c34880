"""The ops of decoders, against loops written out token by token."""

import numpy as np
import pytest

from compiler.errors import ShapeError
from compiler.ops import OPS, evaluate

GENERATOR = np.random.default_rng(0)


def draw(*shape):
    return GENERATOR.standard_normal(shape).astype(np.float32)


def run(op, *inputs, **attributes):
    return evaluate(op, {**OPS[op].defaults, **attributes}, inputs)


def attend(query, keys, values, cap=0.0, sink=-np.inf):
    scores = keys @ query / np.sqrt(len(query))
    powers = np.exp(cap * np.tanh(scores / cap) if cap else scores)
    return powers @ values / (powers.sum() + np.exp(sink))


NEW, HELD = (1, 5, 3), (9, 5, 7)
RAGGED = {"layout": "BSND", "causal": True, "query_lens": NEW, "kv_lens": HELD}
TOKENS = [(sum(HELD[:i]), HELD[i] - NEW[i] + at) for i in range(3) for at in range(NEW[i])]
"""For each query, where its sequence's keys start, and its place in the sequence."""


@pytest.mark.parametrize(("window", "chunk", "cap"), [(0, 0, 0.0), (3, 0, 0.5), (0, 4, 0.0)])
def test_ragged_attention_with_sinks(window, chunk, cap):
    q, k, v, sinks = draw(1, 9, 4, 8), draw(1, 21, 2, 8), draw(1, 21, 2, 6), draw(4)
    (y,) = run("Attention", q, k, v, None, sinks, **RAGGED, window=window, chunk=chunk, soft_cap=cap)
    for token, (start, place) in enumerate(TOKENS):
        first = max(0, place + 1 - window) if window else place // chunk * chunk if chunk else 0
        seen = slice(start + first, start + place + 1)
        for head in range(4):
            expected = attend(q[0, token, head], k[0, seen, head // 2], v[0, seen, head // 2], cap, sinks[head])
            np.testing.assert_allclose(y[0, token, head], expected, atol=1e-5)


def test_latent_attention_sees_only_the_keys_that_the_indexer_chose():
    q, rope, latent, key_rope = draw(1, 9, 2, 8), draw(1, 9, 2, 4), draw(1, 21, 1, 8), draw(1, 21, 1, 4)
    probes, index, weights = draw(1, 9, 8, 4), draw(1, 21, 1, 4), draw(1, 9, 8)
    (chosen,) = run("SparseIndexer", probes, index, weights, count=3, **RAGGED)
    (y,) = run("Attention", q, latent, latent, None, None, rope, key_rope, None, None, chosen, **RAGGED)
    for token, (start, place) in enumerate(TOKENS):
        merits = [weights[0, token] @ np.maximum(probes[0, token] @ key, 0) for key in index[0, start:, 0][: place + 1]]
        best = start + np.argsort(merits)[::-1][:3]
        keys = np.hstack([latent[0, best, 0], key_rope[0, best, 0]])
        expected = attend(np.hstack([q[0, token, 1], rope[0, token, 1]]), keys, latent[0, best, 0])
        np.testing.assert_allclose(y[0, token, 1], expected, atol=1e-5)


def test_an_int8_cache_is_scaled_by_head():
    q, cache, scale = draw(2, 1, 2, 4), GENERATOR.integers(-9, 9, (2, 5, 2, 4), np.int8), np.abs(draw(2, 4))
    (y,) = run("Attention", q, cache, cache, None, None, None, None, scale, scale, layout="BSND")
    held = cache[1, :, 1] * scale[1]
    np.testing.assert_allclose(y[1, 0, 1], attend(q[1, 0, 1], held, held), atol=1e-4)
    with pytest.raises(ShapeError, match="needs its scales"):
        run("Attention", q, cache, cache, layout="BSND")


def test_lengths_must_add_up():
    with pytest.raises(ShapeError, match="kv_lens must add up to the 20 keys"):
        run("Attention", draw(1, 9, 1, 2), *[draw(1, 20, 1, 2)] * 2, **RAGGED)


def test_a_bias_and_groups_steer_the_choice_but_not_the_shares():
    scores = np.float32([[0.9, 0.1, 0.6, 0.5, 0.2, 0.3]])
    logits, options = np.log(scores / (1 - scores)), {"k": 2, "score": "sigmoid", "groups": 3}
    assert run("MoeGating", logits, **options)[1].tolist() == [[2, 3]]
    assert run("MoeGating", logits, **options, group_best=1)[1].tolist() == [[0, 1]]
    shares, experts = run("MoeGating", logits, np.float32([0, 0, 0, 0, 1, 0]), **options, renormalise=True, scale=2.0)
    assert experts.tolist() == [[4, 5]]
    np.testing.assert_allclose(shares, [[0.8, 1.2]], atol=1e-6)


def test_chips_that_share_the_experts_add_up_to_the_whole_layer():
    x, weights, biases = draw(7, 4), draw(6, 4, 3), draw(6, 3)
    shares, experts = run("MoeGating", draw(7, 6), k=2)
    total = 0
    for first in (0, 3):
        rows, places, sizes = run("MoeRoute", x, experts, count=3, first=first)
        (rows,) = run("GroupedMatMul", rows, weights[first:][:3], sizes, None, biases[first:][:3])
        total += run("MoeUnpermute", rows, places, shares)[0]
    expected = [sum(s * (x[t] @ weights[e] + biases[e]) for s, e in zip(shares[t], experts[t])) for t in range(7)]
    np.testing.assert_allclose(total, expected, atol=1e-5)


def test_a_clamped_gate():
    (y,) = run("SwiGlu", np.float32([9, -1, 8, -8]), axis=0, alpha=2.0, limit=7.0, shift=1.0)
    np.testing.assert_allclose(y, [7 / (1 + np.exp(-14)) * 8, -1 / (1 + np.exp(2)) * -6], rtol=1e-6)


def test_heads_are_normalised_and_partly_turned():
    qkv, cos, sin = np.float32([[2, 2, 2, 2, 0, 6, 0, 0, 1, 2, 3, 4]]), np.float32([[0, 0]]), np.float32([[1, 1]])
    gains = np.float32([1, 2, 3, 4]), np.ones(4, np.float32)
    heads = run("SplitNormRotary", qkv, cos, sin, *gains, heads=1, kv_heads=1, epsilon=0)
    np.testing.assert_allclose(np.squeeze(heads), [[-2, 1, 3, 4], [-2, 0, 0, 0], [1, 2, 3, 4]])


def test_a_convolution_carries_on_from_its_state_unless_the_sequence_is_new():
    state, x, weight = np.float32([[[1], [2]], [[7], [7]]]), np.float32([[3], [4], [5]]), np.float32([[100, 10, 1]])
    state, y = run("CausalConv", state, x, weight, query_lens=(2, 1), kv_lens=(6, 1), activation="")
    assert (y.ravel().tolist(), state.ravel().tolist()) == ([123, 234, 5], [3, 4, 0, 5])


def test_the_delta_rule_replaces_what_a_key_recalled():
    key, values = np.float32([[[3, 0, 0, 0]]] * 2), np.float32([[[8]], [[2]]])
    decay, beta = np.log(np.float32([[1], [0.5]])), np.float32([[1], [0.5]])
    state, y = run("GatedDeltaRule", np.ones((1, 1, 4, 1), np.float32), key, key, values, decay, beta)
    np.testing.assert_allclose(state.ravel(), [3, 0.5, 0.5, 0.5], atol=1e-5)  # 8 fades to 4, and moves halfway to 2
    np.testing.assert_allclose(y.ravel(), [4, 1.5], atol=1e-5)
