"""BERT and ViT. Attention is written out in matrix products, as exporters do, and left for the compiler to fuse."""

from compiler.frontends.builder import Builder, Handle, apply
from workloads.layers import conv, layer_norm, linear
from workloads.vision import image_input

_HIDDEN, _HEADS, _INTERMEDIATE = 768, 12, 3072
_VOCABULARY, _POSITIONS, _PATCH = 30522, 512, 16


def bert(builder: Builder, batch: int, seq_len: int, layers: int) -> None:
    builder.info.auto_precision = "fp16"
    builder.info.tokens = batch * seq_len
    ids = builder.input("input_ids", (batch, seq_len), "int64", values=(0, _VOCABULARY))
    attended = builder.input("attention_mask", (batch, seq_len), "int64", values=(1, 2))
    types = builder.input("token_type_ids", (batch, seq_len), "int64", values=(0, 2))
    with builder.scope("embeddings"):
        words, segments, positions = (
            builder.weight((rows, _HIDDEN), "fp32") for rows in (_VOCABULARY, 2, max(_POSITIONS, int(seq_len)))
        )
        x = apply("Gather", words, ids) + apply("Gather", segments, types) + positions[:seq_len]
        x = layer_norm(x, "norm", 1e-12)
        mask = (1.0 - attended[:, None, None, :].to("fp32")) * -10000.0
    for index in range(layers):
        with builder.scope(f"encoder.layer.{index}"):
            x = layer_norm(x + _self_attention(x, mask), "attention_norm", 1e-12)
            x = layer_norm(x + _feed_forward(x), "output_norm", 1e-12)
    with builder.scope("pooler"):
        pooled = apply("Tanh", linear(x[:, 0], "dense", _HIDDEN))
    builder.output(last_hidden_state=x, pooler_output=pooled)


def vit(builder: Builder, batch: int, image_size: int, layers: int) -> None:
    image = image_input(builder, batch, image_size, multiple=_PATCH)
    with builder.scope("embeddings"):
        x = conv(image, "patches", _HIDDEN, _PATCH, _PATCH, pad=0, norm=False, activation=None)
        x = x.reshape(batch, _HIDDEN, -1).transpose(1, 2)
        class_token = apply("Expand", builder.weight((1, 1, _HIDDEN), "fp32"), shape=(batch, 1, _HIDDEN))
        x = apply("Concat", class_token, x, axis=1)
        x = x + builder.weight((1, *x.shape[1:]), "fp32")
    for index in range(layers):
        with builder.scope(f"encoder.layer.{index}"):
            x = x + _self_attention(layer_norm(x, "attention_norm", 1e-6), None)
            x = x + _feed_forward(layer_norm(x, "mlp_norm", 1e-6))
    with builder.scope("head"):
        builder.output(logits=linear(layer_norm(x, "norm", 1e-6)[:, 0], "dense", 1000))


def _self_attention(x: Handle, mask: Handle | None) -> Handle:
    with x.builder.scope("attention"):
        q, k, v = (linear(x, name, _HIDDEN).reshape(*x.shape[:2], _HEADS, -1) for name in ("query", "key", "value"))
        scores = q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1) * q.shape[3] ** -0.5
        context = apply("Softmax", scores if mask is None else scores + mask) @ v.transpose(0, 2, 1, 3)
        return linear(context.transpose(0, 2, 1, 3).reshape(x.shape), "output", _HIDDEN, gain=0.5)


def _feed_forward(x: Handle) -> Handle:
    with x.builder.scope("mlp"):
        return linear(apply("Gelu", linear(x, "up", _INTERMEDIATE)), "down", _HIDDEN, gain=0.5)
