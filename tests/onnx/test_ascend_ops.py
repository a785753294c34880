"""Ops that only CANN has, against the standard ops that mean the same."""

import numpy as np
import pytest

import npusim
from tests.onnx.support import assert_close, random, reference, single


def run(op, operands, **attributes):
    model, inputs = single(op, operands, **attributes)
    return npusim.simulate(npusim.compile(model, precision="origin"), inputs=inputs)


@pytest.mark.parametrize("layout", ["BSH", "BNSD"])
@pytest.mark.parametrize("gap", [[], [None]])
def test_prompt_flash_attention(layout, gap):
    shapes = [(2, 6, 64), (2, 9, 32), (2, 9, 32)] if layout == "BSH" else [(2, 4, 6, 16), (2, 2, 9, 16), (2, 2, 9, 16)]
    qkv, hidden = [random(*shape, seed=seed) for seed, shape in enumerate(shapes)], ~np.tri(6, 9, 2, dtype=bool)
    attributes = {"num_heads": 4, "num_key_value_heads": 2, "scale_value": 0.2, "input_layout": layout}
    result = run("npu.NPUPromptFlashAttention", [*qkv, *gap, hidden], fed=3, **attributes)
    heads = {"q_num_heads": 4, "kv_num_heads": 2} if layout == "BSH" else {}
    assert_close(result.outputs, reference(*single("Attention", [*qkv, ~hidden], opset=23, fed=3, scale=0.2, **heads)))
    assert "attention" in list(result.kernels["family"])


def test_incremental_attention_reads_only_the_given_lengths():
    q, k, v = random(1, 2, 1, 16), random(1, 2, 9, 16), random(1, 2, 9, 16, seed=1)
    result = run("NPUIncreFlashAttention", [q, k, v, None, None, np.array([5])], fed=3, input_layout="BNSD")
    twin = single("Attention", [q, k[:, :, :5], v[:, :, :5]], opset=23, fed=3, scale=1.0)
    assert_close(result.outputs, reference(*twin))


@pytest.mark.parametrize("total", [10, 200])
def test_batch_multi_class_nms(total):
    corners = np.abs(random(2, 40, 2))
    boxes, scores = np.concatenate([corners, corners + 1], -1), random(2, 40, 3)
    limits = {"iou_threshold": 0.4, "score_threshold": 0.25, "max_size_per_class": 5, "max_total_size": total}
    result = run("BatchMultiClassNMS", [boxes[:, :, None], scores], fed=2, outputs=4, **limits)
    operands = [boxes, scores.transpose(0, 2, 1), np.array([5]), np.float32([0.4]), np.float32([0.25])]
    chosen = reference(*single("NonMaxSuppression", operands, fed=2))["y0"]
    for image, (found_boxes, found_scores, classes, count) in enumerate(zip(*result.outputs.values())):
        best = sorted(((scores[i, box, label], label, box) for i, label, box in chosen if i == image), reverse=True)
        wanted_scores, labels, rows = map(list, zip(*best[:total]))
        assert (count, list(classes[:count]), list(found_scores[:count])) == (len(rows), labels, wanted_scores)
        assert np.array_equal(found_boxes[:count], boxes[image, rows])
        assert not found_boxes[count:].any()
    assert result.summary["aicpu_kernel_count"] == 0
